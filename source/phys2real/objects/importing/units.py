"""Deciding what a mesh's numbers mean."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from phys2real.core.errors import InputError
from phys2real.objects.model import POSSIBLE_LENGTH

type Unit = Literal["m", "cm", "mm", "in"]

METRES_PER: dict[str, float] = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}
PLAUSIBLE_LENGTH = (0.02, 1.0)
"""A file that names no unit is taken to be in metres if its longest side is then in this range [m]."""


def in_centimetres(size: Iterable[float]) -> str:
    """Format the sides of a box [m] in centimetres, to three significant digits."""
    return " × ".join(np.format_float_positional(100 * side, 3, fractional=False, trim="-") for side in size) + " cm"


def _name(metres: float) -> str:
    """The name of the unit that is this many metres long."""
    units = METRES_PER | {"µm": 1e-6, "ft": 0.3048}
    return next((name for name, size in units.items() if np.isclose(size, metres)), f"{metres:g} m")


def choose_scale(extents: NDArray[np.float64], stated: float | None, asked: Unit | None) -> tuple[float, str]:
    """The metres per unit of a mesh with these `extents` (3,), and words that say where that came from.

    The unit that the user `asked` for takes the place of the metres per unit that the file `stated`. Either applies
    to the numbers as they stand in the file.
    """
    shortest, longest = POSSIBLE_LENGTH
    if asked is not None:
        scale = METRES_PER[asked]
        origin = f"--units {asked}"
        if stated is not None and _name(stated) != asked:
            origin += f", in place of the file's own unit, {_name(stated)}"
    elif stated is not None:
        scale = stated
        origin = f"the file's own unit, {_name(stated)}"
    else:
        scale = 1.0
        origin = "metres, as the file names no unit"
        shortest, longest = PLAUSIBLE_LENGTH
    if shortest <= scale * extents.max() <= longest:
        return scale, origin
    sizes = "; ".join(f"{name}: {in_centimetres(extents * size)}" for name, size in METRES_PER.items())
    raise InputError(f"The mesh has an unlikely size when read with {origin}. Choose --units by its size: {sizes}.")
