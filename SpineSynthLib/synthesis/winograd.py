"""A 3x3x3 convolution for float32 on the CPU, where the arithmetic limits the speed.

Winograd's F(6, 3) algorithm along z (Lavin and Gray 2016) computes 6 output planes from 8 planar convolutions, where
the direct method needs 18. It evaluates the planes and the kernel as polynomials at 8 points, and interpolates their
product. Its rounding error is about 1e-5 of the output, which rules out lower precisions.
"""

from collections.abc import Callable
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn import functional

from SpineSynthLib.synthesis.parallel import run_chunks

OUTPUT_PLANES, INPUT_PLANES = 6, 8
FINITE_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
CHUNK_VALUES = 2**20
"""The approximate size of the transformed planes that are held at once."""


def _make_evaluation_matrix(coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial at FINITE_POINTS and at infinity."""
    finite = np.vander(FINITE_POINTS, coefficient_count, increasing=True)
    return torch.from_numpy(np.vstack([finite, np.eye(coefficient_count)[-1]]))


INPUT_TRANSFORM = _make_evaluation_matrix(INPUT_PLANES).inverse().T.float()
KERNEL_TRANSFORM = _make_evaluation_matrix(3).float()
OUTPUT_TRANSFORM = _make_evaluation_matrix(OUTPUT_PLANES).T.float()


PlaneGroup = tuple[int, int]
"""The index in the batch, and the z index of the first of OUTPUT_PLANES output planes."""


class WinogradConv3d(nn.Conv3d):
    """A 3x3x`x_taps` convolution with zero padding. Lower precisions and GPUs use `nn.Conv3d`'s own method."""

    def __init__(self, in_channels: int, out_channels: int, x_taps: int = 3) -> None:
        super().__init__(in_channels, out_channels, (3, 3, x_taps), padding=(1, 1, x_taps // 2))

    def reset_parameters(self) -> None:
        """Leave the weights uninitialised: a generator always loads or draws them, and drawing takes 50 ms."""

    def forward(self, features: Tensor, *, add_input: bool = False, apply_relu: bool = False) -> Tensor:
        """Return the convolution of `features`, plus `features` if `add_input`, then rectified if `apply_relu`."""
        if not features.is_cpu or features.dtype != torch.float32:
            output = super().forward(features)
            output = output.add_(features) if add_input else output
            return output.relu_() if apply_relu else output
        weight = self.weight.clone()
        if add_input:
            weight[:, :, 1, 1, weight.shape[4] // 2].diagonal().add_(1)
        return _WinogradFunction.apply(features, weight, self.bias, apply_relu)


class _WinogradFunction(torch.autograd.Function):
    """Both gradients are convolutions too, so they have the same saving."""

    @staticmethod
    def forward(context: FunctionCtx, features: Tensor, weight: Tensor, bias: Tensor, apply_relu: bool) -> Tensor:
        output = _convolve(features, weight, bias, apply_relu)
        context.save_for_backward(features, weight, *([output] if apply_relu else []))
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # noqa: ANN401
        features, weight, *rectified = context.saved_tensors
        if rectified:
            gradient = torch.ops.aten.threshold_backward(gradient, rectified[0], 0)
        return (
            _convolve(gradient, weight.flip(2, 3, 4).transpose(0, 1), None, apply_relu=False),
            _compute_weight_gradient(features, gradient, weight.shape[4]),
            gradient.sum(dim=(0, 2, 3, 4)),
            None,
        )


def _convolve(features: Tensor, weight: Tensor, bias: Tensor | None, apply_relu: bool) -> Tensor:
    count, _, z, y, x = features.shape
    kernels = torch.einsum("pz,oizyx->poyxi", KERNEL_TRANSFORM, weight).contiguous().movedim(-1, 2)
    # The output transform has a column of ones for the point 1, so that plane carries the bias.
    biases = [bias if point == 1 else None for point in (*FINITE_POINTS, np.inf)]
    features = features.contiguous(memory_format=torch.channels_last_3d)
    output = features.new_empty(count, z, y, x, len(weight)).movedim(-1, 1)
    output_planes = output.movedim(1, -1).flatten(2)

    def convolve_groups(groups: list[PlaneGroup]) -> None:
        images = _transform_planes(features, groups, INPUT_TRANSFORM)
        products = images.movedim(2, -1)
        if weight.shape[0] != weight.shape[1]:
            products = products.new_empty(*products.shape[:-1], len(weight))
        for image, kernel, plane_bias, product in zip(images, kernels, biases, products, strict=True):
            product.copy_(
                functional.conv2d(image, kernel, plane_bias, padding=(1, weight.shape[4] // 2)).movedim(1, -1)
            )
        for position, (index, start) in enumerate(groups):
            planes = output_planes[index, start : start + OUTPUT_PLANES]
            torch.mm(OUTPUT_TRANSFORM[: len(planes)], products[:, position].flatten(1), out=planes)
            if apply_relu:
                planes.relu_()

    _run_plane_groups(convolve_groups, features)
    return output


def _compute_weight_gradient(features: Tensor, output_gradient: Tensor, x_taps: int) -> Tensor:
    features, output_gradient = (
        tensor.contiguous(memory_format=torch.channels_last_3d) for tensor in (features, output_gradient)
    )
    kernel = features.new_empty(output_gradient.shape[1], 3, x_taps, features.shape[1]).movedim(-1, 1)
    partial_sums: dict[PlaneGroup, Tensor] = {}

    def correlate_groups(groups: list[PlaneGroup]) -> None:
        images = _transform_planes(features, groups, INPUT_TRANSFORM)
        gradients = _transform_planes(output_gradient, groups, OUTPUT_TRANSFORM.T)
        # Unlike `nn.grad.conv2d_weight`, this takes the layout from `kernel`, which avoids a conversion of the planes.
        geometry = (None, (1, 1), (1, x_taps // 2), (1, 1), False, (0, 0), 1, (False, True, False))
        partial_sums[groups[0]] = torch.stack(
            [
                torch.ops.aten.convolution_backward(gradient, image, kernel, *geometry)[1].movedim(1, -1)
                for image, gradient in zip(images, gradients, strict=True)
            ]
        )

    _run_plane_groups(correlate_groups, features)
    total = sum(partial_sums[group] for group in sorted(partial_sums))  # A fixed order keeps training reproducible.
    return torch.einsum("pz,poyxi->ozyxi", KERNEL_TRANSFORM, total).movedim(-1, 1)


def _transform_planes(features: Tensor, groups: list[PlaneGroup], transform: Tensor) -> Tensor:
    """Return `transform` times the planes centred on each group, as (INPUT_PLANES, groups, channels, y, x)."""
    _, channels, _, y, x = features.shape
    planes, halo = features.movedim(1, -1).flatten(2), (transform.shape[1] - OUTPUT_PLANES) // 2
    transformed = features.new_empty(INPUT_PLANES, len(groups), planes.shape[2])
    for position, (index, start) in enumerate(groups):
        window = planes[index, max(start - halo, 0) : start + OUTPUT_PLANES + halo]
        torch.mm(transform[:, max(halo - start, 0) :][:, : len(window)], window, out=transformed[:, position])
    return transformed.view(INPUT_PLANES, -1, y, x, channels).movedim(-1, 2)


def _run_plane_groups(process_groups: Callable[[list[PlaneGroup]], None], features: Tensor) -> None:
    """Call `process_groups` in parallel for chunks of the plane groups of `features`, with equal work per thread."""
    count, channels, z, y, x = features.shape
    groups = [(index, start) for index in range(count) for start in range(0, z, OUTPUT_PLANES)]
    max_chunk_size = max(CHUNK_VALUES // (INPUT_PLANES * channels * y * x), 2)
    thread_groups = ceil(len(groups) / torch.get_num_threads())
    chunk_size = ceil(thread_groups / ceil(thread_groups / max_chunk_size))
    run_chunks(lambda chunk: process_groups(groups[chunk]), len(groups), chunk_size, features.device)
