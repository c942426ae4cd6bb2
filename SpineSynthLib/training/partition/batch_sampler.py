"""Augmentation of the partition examples: frame errors, truncation by the field of view and segmentation errors."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from SpineSynthLib.anatomy.partition.input_grid import CELLS_PER_LEVEL, CENTRE_XYZ, SHAPE_ZYX, get_cell_size_mm
from SpineSynthLib.training.partition.examples import Example, ExampleKind

SAMPLING_WEIGHTS = {
    ExampleKind.CT: 0.56,
    ExampleKind.PHANTOM: 0.2,
    ExampleKind.MR_BODY: 0.12,
    ExampleKind.MR_SLAB: 0.12,
}
NEW_VIEW_FRACTION = 1 / 3
VIEW_CACHE_SIZE = 1000
CELLS_XYZ = torch.from_numpy(np.indices(SHAPE_ZYX)[::-1].reshape(3, -1).T - CENTRE_XYZ).float()


class BatchSampler:
    """Sampler of augmented views of `examples` on the input grid, weighted by `SAMPLING_WEIGHTS`."""

    def __init__(self, examples: Sequence[Example], seed: int) -> None:
        self.examples, self.rng = examples, np.random.default_rng(seed)
        self.masks = [torch.from_numpy(example.masks)[None] / 255 for example in examples]
        kinds = [example.kind for example in examples]
        weights = np.array([SAMPLING_WEIGHTS[kind] / kinds.count(kind) for kind in kinds])
        self.probabilities = weights / weights.sum()
        self.view_caches: dict[bool, deque[Tensor]] = {
            corrupted: deque(maxlen=VIEW_CACHE_SIZE) for corrupted in (False, True)
        }

    @torch.autocast("cpu", enabled=False)
    def sample_batch(self, batch_size: int, corrupted: bool) -> Tensor:
        """Return (batch_size, 2, z, y, x) body and arch masks, with truncation and segmentation errors if `corrupted`.

        Making a view costs more than training on it, so views are cached and reused with random flips.
        """
        view_cache = self.view_caches[corrupted]
        new_indices = self.rng.choice(len(self.examples), round(NEW_VIEW_FRACTION * batch_size), p=self.probabilities)
        view_cache.extend(self._make_view(index, corrupted) for index in new_indices)
        views = [view_cache[index] for index in self.rng.integers(len(view_cache), size=batch_size)]
        return torch.stack([view.flip(-1) if self.rng.random() < 0.5 else view for view in views])

    def _make_view(self, index: int, corrupted: bool) -> Tensor:
        """Return the (2, z, y, x) masks of example `index`, resampled in a randomly perturbed frame."""
        rng, example = self.rng, self.examples[index]
        error_scale = rng.choice([0.5, 1, 1.8], p=[0.4, 0.4, 0.2])
        rotation = Rotation.from_rotvec(error_scale * rng.normal(0, (8, 7, 9)), degrees=True).as_matrix()
        stretch = np.exp(error_scale * rng.normal(0, 0.09) + rng.normal(0, 0.06, 3))
        view_to_local, shift = stretch[:, None] * rotation, error_scale * rng.normal(0, 0.8, 3)
        slab = (
            self._sample_field_of_view()
            if corrupted and example.kind != ExampleKind.MR_SLAB and rng.random() < 0.5
            else None
        )
        if slab:
            normal, low, high = slab
            shift += normal * (max(low, -6) + min(high, 6)) / 2  # Centre the frame on the visible part of the body.

        to_index = np.linalg.solve(
            example.ijk_to_lps, example.frame.make_ijk_to_lps(np.zeros(3), get_cell_size_mm(example.frame))
        )
        sizes = np.array(example.masks.shape[:0:-1])
        linear = 2 * to_index[:3, :3] @ view_to_local / sizes[:, None]
        offset = (2 * (to_index[:3, :3] @ shift + to_index[:3, 3]) + 1) / sizes - 1
        sampling_grid = torch.addmm(torch.from_numpy(offset).float(), CELLS_XYZ, torch.from_numpy(linear.T).float())
        masks = functional.grid_sample(self.masks[index], sampling_grid.view(1, *SHAPE_ZYX, 3), align_corners=False)[0]
        if slab:
            slab_coordinates = (CELLS_XYZ @ torch.from_numpy(normal @ view_to_local).float() + normal @ shift).view(
                SHAPE_ZYX
            )
            masks *= (torch.minimum(slab_coordinates - low, high - slab_coordinates) / 1.2 + 0.5).clamp(0, 1)
        return self._corrupt_masks(masks) if corrupted else masks

    def _sample_field_of_view(self) -> tuple[np.ndarray, float, float]:
        """Return a unit normal and the visible range along it in cells, for a sagittal slab or one end of a scan."""
        rng = self.rng
        if rng.random() < 0.6:
            normal = rng.normal((1, 0, 0), 0.15)
            centre, half_width = rng.normal(0, 0.15) * CELLS_PER_LEVEL, rng.uniform(0.16, 0.9) * CELLS_PER_LEVEL
            return normal / np.linalg.norm(normal), centre - half_width, centre + half_width
        normal = rng.normal((0, 0, rng.choice([-1, 1])), 0.3)
        return normal / np.linalg.norm(normal), rng.uniform(-0.5, 0.4) * CELLS_PER_LEVEL, 99.0

    def _corrupt_masks(self, masks: Tensor) -> Tensor:
        """Randomly erase parts of the arch or the whole body, simulate thick slices and perturb the boundary."""
        rng = self.rng
        if rng.random() < 0.4:
            masks[1] *= (2 * self._sample_noise() + rng.uniform(-1, 2)).clamp(0, 1)
        if rng.random() < 0.05:
            masks[0] = 0
        if rng.random() < 0.3:
            axis = int(rng.choice([1, 3, 3]))
            masks = (masks.roll(1, axis) + 2 * masks + masks.roll(-1, axis)) / 4
        if rng.random() < 0.5:
            occupancy = masks.sum(0).clamp(1e-4, 1)
            perturbed = occupancy + occupancy * (1 - occupancy) * (1.5 * self._sample_noise() + rng.normal(0, 1))
            masks *= perturbed.clamp(0, 1) / occupancy
        return masks

    def _sample_noise(self) -> Tensor:
        """Return smooth Gaussian noise of shape `SHAPE_ZYX`."""
        coarse = torch.from_numpy(self.rng.standard_normal((1, 1, 5, 7, 7), np.float32))
        return functional.interpolate(coarse, SHAPE_ZYX, mode="trilinear")[0, 0]
