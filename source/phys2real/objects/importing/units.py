"""Deciding what a mesh's numbers mean."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from phys2real.errors import InputError

type Unit = Literal["m", "cm", "mm", "in"]
type Axis = Literal["x", "y", "z"]

METRES_PER: dict[str, float] = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}
PLAUSIBLE_LENGTH = (0.02, 1.0)
"""A file that names no unit is taken to be in metres if that makes it this long."""
POSSIBLE_LENGTH = (0.005, 3.0)
"""Outside this, even a stated unit is taken to be a mistake."""


def in_centimetres(size: Iterable[float]) -> str:
    return " × ".join(np.format_float_positional(100 * side, 3, fractional=False, trim="-") for side in size) + " cm"


def choose_scale(extents: NDArray[np.float64], stated: float | None, asked: Unit | None) -> tuple[float, str]:
    """Metres per unit, and where that came from, for a mesh of these `extents` in its own units."""
    if asked is not None:
        scale, origin, bounds = METRES_PER[asked], f"--units {asked}", POSSIBLE_LENGTH
    elif stated is not None:
        name = next((name for name, size in METRES_PER.items() if np.isclose(size, stated)), f"{stated:g} m")
        scale, origin, bounds = stated, f"the file's own unit, {name}", POSSIBLE_LENGTH
    else:
        scale, origin, bounds = 1.0, "metres, as the file names no unit", PLAUSIBLE_LENGTH
    if bounds[0] <= scale * extents.max() <= bounds[1]:
        return scale, origin
    sizes = "; ".join(f"{name}: {in_centimetres(extents * size)}" for name, size in METRES_PER.items())
    raise InputError(f"The mesh has an unlikely size when read with {origin}. Choose --units by its size: {sizes}.")
