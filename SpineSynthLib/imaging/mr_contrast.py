"""Classification of MR contrast from sequence parameters, image types and series names."""

import re
from collections.abc import Sequence, Set
from enum import StrEnum
from pathlib import Path


class Contrast(StrEnum):
    """MR contrasts in order of preference. FAT and later members are used only if the user selects them."""

    T2 = "T2"
    WATER = "water"
    T1 = "T1"
    IN_PHASE = "in-phase"
    OTHER = "MR"
    FAT_SUPPRESSED = "fat-suppressed"
    OPPOSED_PHASE = "opposed-phase"
    FAT = "fat"
    PHASE = "phase"
    DIFFUSION = "diffusion"
    PROJECTION = "projection"
    LOCALISER = "localiser"

    @property
    def rank(self) -> int:
        return list(Contrast).index(self)

    @property
    def is_suitable(self) -> bool:
        return self.rank < Contrast.FAT.rank


DIXON_TOKEN_PATTERN = re.compile(r"(?<![a-z0-9])(water|fat|(in|out|opp)[-_ ]?phase|w|f|in|ip|opp?)(?![a-z0-9])")
T2_ECHO_MS, SHORT_ECHO_MS, T1_REPETITION_MS, STIR_INVERSION_MS = 60, 30, 1000, (100, 260)

# Each entry has values of Image Type and related tags, and a pattern for the name. The first match wins.
CONTRAST_INDICATORS = {
    Contrast.LOCALISER: ({"LOCALIZER"}, r"\b(locali[sz]er\w*|loc|\w*scout|survey)\b"),
    Contrast.PROJECTION: ({"MIP", "PROJECTION IMAGE"}, r"\b(mip|myelo\w*)\b"),
    Contrast.DIFFUSION: ({"DIFFUSION", "ADC"}, r"\b(dwi|dti|adc)\b"),
    Contrast.PHASE: ({"P", "PHASE", "PHASE MAP", "IMAGINARY"}, r"\bpart phase\b"),
    Contrast.WATER: ({"WATER", "W"}, r"\bwater\b(?! fat)|(?<!\bt[12]) w$"),
    Contrast.FAT: ({"FAT", "F", "FAT_FRACTION", "FF"}, r"(?<!water )\bfat\b(?! sat| sup)|\bdixon\b.* ff?$"),
    Contrast.IN_PHASE: ({"IN_PHASE", "IP"}, r"\bin ?phase\b|\bdixon\b.* (in|ip)$"),
    Contrast.OPPOSED_PHASE: ({"OUT_PHASE", "OPP_PHASE", "OP"}, r"\b(out|opp|opposed) ?phase\b|\bdixon\b.* opp?$"),
    Contrast.FAT_SUPPRESSED: ({"FS", "STIR"}, r"\b(stir|tirm|spair|spir|fs|fat ?sat|fat supp\w*)\b"),
}


def classify_contrast(
    name: str, types: Set[str] = frozenset(), echo_ms: float = 0, repetition_ms: float = 0, inversion_ms: float = 0
) -> Contrast:
    """Classify an image from its `name` (series description or file stem), DICOM `types` and sequence times.

    `types` are the upper-case values of Image Type and related tags. A time of 0 means unknown.
    """
    words = " ".join(re.findall(r"[a-z0-9]+", name.lower()))
    name_matches = [contrast for contrast, (_, pattern) in CONTRAST_INDICATORS.items() if re.search(pattern, words)]
    type_matches = [contrast for contrast, (values, _) in CONTRAST_INDICATORS.items() if values & types]
    if Contrast.LOCALISER in name_matches:
        return Contrast.LOCALISER
    if (
        matches := type_matches or name_matches
    ):  # All images of a Dixon series share its name, so the type has priority.
        return matches[0]
    if STIR_INVERSION_MS[0] <= inversion_ms <= STIR_INVERSION_MS[1]:
        return Contrast.FAT_SUPPRESSED
    if echo_ms >= T2_ECHO_MS:
        return Contrast.T2
    is_short_echo = 0 < echo_ms < SHORT_ECHO_MS
    if not is_short_echo and ("T2" in types or re.search(r"(\b|\b[a-z])t2", words)):
        return Contrast.T2
    if "T1" in types or re.search(r"(\b|\b[a-z])t1", words) or (is_short_echo and 0 < repetition_ms < T1_REPETITION_MS):
        return Contrast.T1
    return Contrast.OTHER


def find_dixon_partners(paths: Sequence[Path]) -> set[Path]:
    """Return the `paths` whose name differs from that of a water image only by a Dixon token, such as fat or opp."""
    tokens = {
        path: (match[0], (path.parent, match.string[: match.start()], match.string[match.end() :]))
        for path in paths
        for match in DIXON_TOKEN_PATTERN.finditer(path.name.lower())
    }
    water_remainders = {remainder for token, remainder in tokens.values() if token in ("water", "w")}
    return {
        path
        for path, (token, remainder) in tokens.items()
        if remainder in water_remainders and token not in ("water", "w")
    }
