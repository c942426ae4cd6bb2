"""The JSON form of spots in the scene. Saved scenes depend on its keys.

A record has the fields of `Spot`, `done`, and the ID of its `segment`. Its `fix`, if any, has the `action`, the `mask`
and, under `SEGMENT_KEYS`, the IDs of the segments that lose and gain the voxels. `anchors_lps` has a point inside each
of these segments, by which they are identified again after a merge or a split.
"""

import base64
import zlib
from typing import Any

import numpy as np

from SpineSynthLib.anatomy.segmentation.spot import Fix, Spot
from SpineSynthLib.imaging.volume import Volume

type SpotRecord = dict[str, Any]

SEGMENT_KEYS = ("source", "target")


def encode_spots(spots: list[Spot], labels: Volume) -> list[SpotRecord]:
    """Return the records of `spots`, which were found in `labels`, without segment IDs."""
    foreground_indices = np.argwhere(labels.array > 0)
    foreground_labels = labels.array[tuple(foreground_indices.T)]
    records = []
    for spot in spots:
        record = vars(spot) | {"done": False}
        if fix := spot.fix:
            anchors_lps = {}
            for key, label in zip(SEGMENT_KEYS, (fix.old_label, fix.new_label), strict=True):
                if label:
                    indices = foreground_indices[foreground_labels == label]
                    offsets = indices - labels.grid.to_index(np.array(spot.position_lps))
                    anchors_lps[key] = labels.grid.to_lps(indices[np.square(offsets).sum(axis=1).argmin()]).tolist()
            record["fix"] = {"action": fix.action, "mask": _encode_mask(fix.mask), "anchors_lps": anchors_lps}
        records.append(record)
    return records


def describe_fix(fix: dict[str, Any], levels: dict[str, int]) -> str:
    """Return the text of `fix` for the `levels` by segment ID, or "" if its segments were removed or merged."""
    if any(fix.get(key) not in levels for key in fix["anchors_lps"]):
        return ""
    old_label, new_label = (levels.get(fix.get(key, ""), 0) for key in SEGMENT_KEYS)
    return Fix(decode_mask(fix["mask"]), old_label, new_label).describe() if old_label != new_label else ""


def decode_mask(encoded_mask: dict[str, Any]) -> Volume:
    """Return the writable bool volume of a fix's `mask`."""
    voxels = np.frombuffer(zlib.decompress(base64.b64decode(encoded_mask["voxels"])), bool)
    return Volume(voxels.reshape(encoded_mask["shape_zyx"]).copy(), np.array(encoded_mask["ijk_to_lps"]))


def _encode_mask(mask: Volume) -> dict[str, Any]:
    return {
        "shape_zyx": mask.array.shape,
        "ijk_to_lps": mask.ijk_to_lps.tolist(),
        "voxels": base64.b64encode(zlib.compress(mask.array.tobytes())).decode(),
    }
