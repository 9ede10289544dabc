"""The options of `scan` that decide its result. This module is quick to import, as `--help` needs it."""

from dataclasses import dataclass
from pathlib import Path

from phys2real.core.errors import InputError
from phys2real.core.options import Options, com_range_option, lay_flat_option, option, support_tolerance_option

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
RULER = 0.150
"""The length of the line on the marker sheet [m]."""


@dataclass(frozen=True, kw_only=True)
class ScanOptions(Options):
    """How the footage is scaled, segmented and reconstructed."""

    length: float | None = option(
        "The object's longest side [m]. It is required unless the object lies on the marker sheet.",
        None,
        metavar="M",
        within=(0.01, 1.5),
        unit="metres",
    )
    ruler: float = option(
        "The measured length of the line on your print of the marker sheet [m].",
        RULER,
        metavar="M",
        within=(RULER / 2, 3 * RULER),
        unit="metres",
    )
    point: tuple[float, float] | None = option(
        "A pixel on the object in the first frame, counted from the top left. Use it if the mask is wrong.",
        None,
        metavar="X Y",
    )
    box: tuple[float, float, float, float] | None = option(
        "A box around the object in the first frame, in pixels.", None, metavar="LEFT TOP RIGHT BOTTOM"
    )
    colmap: Path | None = option(
        "An existing COLMAP model of the photos, to use in place of structure from motion.", None, metavar="DIR"
    )
    model: str = option("The SAM 2 segmentation model: a name on the Hugging Face Hub, or a folder.", DEFAULT_MODEL)
    frames: int | None = option(
        "The most frames to use. Default: 60 of a video, or 100 photos.", None, within=(12, 300)
    )
    steps: int | None = option(
        "Optimisation steps for the Gaussian splat. Default: 2,000 on a CPU, 7,000 on CUDA.", None, within=(1, 10**5)
    )
    lay_flat: bool = lay_flat_option()
    com_range: float = com_range_option()
    support_tolerance: float | None = support_tolerance_option()
    seed: int = option("Random seed for matching and fitting.", 0, within=(0, 2**31 - 1))

    def check(self) -> None:
        super().check()
        if self.box:
            left, top, right, bottom = self.box
            if not (left < right and top < bottom):
                raise InputError("--box takes LEFT TOP RIGHT BOTTOM, in pixels from the top left corner.")
