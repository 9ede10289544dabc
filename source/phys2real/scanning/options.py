"""What a user may choose about a scan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
RULER = 0.150
"""The length of the line on the marker sheet [m]."""


@dataclass(frozen=True)
class Options:
    length: Annotated[float | None, tyro.conf.arg(metavar="M")] = None
    """The object's longest side, in metres. Needed unless it lies on the marker sheet."""
    ruler: Annotated[float, tyro.conf.arg(metavar="M")] = RULER
    """How long the line on your print of the sheet came out, in metres."""
    point: Annotated[tuple[float, float] | None, tyro.conf.arg(metavar="X Y")] = None
    """A pixel on the object in the first frame, from the top left, if the wrong thing was found."""
    box: Annotated[tuple[float, float, float, float] | None, tyro.conf.arg(metavar="LEFT TOP RIGHT BOTTOM")] = None
    """A box around the object in the first frame, in pixels."""
    colmap: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """A COLMAP model of the photos, to use in place of finding the cameras."""
    model: str = DEFAULT_MODEL
    """SAM 2: a name on the Hugging Face Hub, or a folder."""
    frames: int | None = None
    """The most frames to use. If left out: 60 of a video, or 100 photos."""
    steps: int | None = None
    """Steps of fitting the splat. If left out: 2,000 on a CPU, 7,000 on CUDA."""
    lay_flat: bool = False
    """Rest the object with its centre of mass as low as it goes, however it stood."""
    com_range: float = 1.0
    """Widens or narrows the area from which training draws the centre of mass, by this factor."""
    support_tolerance: Annotated[float | None, tyro.conf.arg(metavar="M")] = None
    """What is this near the table rests on it, in metres. If left out: 0.001, or up to 0.003 for an uneven scan."""
    seed: int = 0
    """Decides the random choices in matching and fitting."""
