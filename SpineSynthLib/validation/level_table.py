"""The table of mean landmark distance by level and scan (table 4.1 of the thesis)."""

from collections.abc import Mapping

from SpineSynthLib.anatomy.levels import LEVEL_NAMES
from SpineSynthLib.validation.reference_pairing import compute_mean_and_sd

SUMMARY_COLUMNS = ("level", "mean_mm", "sd_mm", "vertebrae")


def make_level_table(distances_mm: Mapping[str, Mapping[int, float]]) -> list[dict[str, object]]:
    """Return one row per level, then the rows `Mean`, `SD` and `Vertebrae` with each scan's statistics.

    `distances_mm` maps a scan name to its mean distance by VerSe number. The summary columns of the row `Mean` cover
    all vertebrae of all scans.
    """
    columns = {
        f"{scan} (scan)" if scan in SUMMARY_COLUMNS else scan: by_level for scan, by_level in distances_mm.items()
    }
    rows: list[dict[str, object]] = []
    for label, name in LEVEL_NAMES.items():
        if values := [by_level[label] for by_level in columns.values() if label in by_level]:
            rows.append(
                {
                    "level": name,
                    **{scan: by_level.get(label) for scan, by_level in columns.items()},
                    **_summarise_distances(values),
                }
            )
    all_distances_mm = [value for by_level in columns.values() for value in by_level.values()]
    for title, key in (("Mean", "mean_mm"), ("SD", "sd_mm"), ("Vertebrae", "vertebrae")):
        cells = {scan: _summarise_distances(list(by_level.values()))[key] for scan, by_level in columns.items()}
        rows.append({"level": title, **cells, **(_summarise_distances(all_distances_mm) if title == "Mean" else {})})
    return [{key: round(cell, 2) if isinstance(cell, float) else cell for key, cell in row.items()} for row in rows]


def _summarise_distances(values: list[float]) -> dict[str, object]:
    mean, sd = compute_mean_and_sd(values)
    return {"mean_mm": mean, "sd_mm": sd, "vertebrae": len(values)}
