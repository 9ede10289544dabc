"""Where the objects on an engine's tables come from: folders, or the generator of shapes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from phys2real.core.errors import InputError
from phys2real.objects.model import OBJECT_FILE, PushObject, find_object, load_object
from phys2real.objects.shapes import SIZES, generate_shapes

ANY = "any"
"""What stands for generated shapes, where an object is named."""
MOST_SHAPES = 2048
"""More tables than this share the shapes."""


class GeneratedShapes(NamedTuple):
    seed: int
    sizes: tuple[float, float] = SIZES
    """The least and the greatest width across [m]."""


type ObjectSource = Path | Sequence[Path] | GeneratedShapes


def find_objects(names: str | Path | Sequence[str | Path]) -> list[Path]:
    """The folders of the objects to train on, without repeats. There are none for `any`, unless that is a folder."""
    listed = [names] if isinstance(names, str | os.PathLike) else list(names)
    if not 1 <= len(listed) <= MOST_SHAPES:
        raise InputError(f"Give an OBJECT, or up to {MOST_SHAPES:,}; or `{ANY}`, for generated shapes.")
    if ANY in map(str, listed) and not Path(ANY, OBJECT_FILE).is_file():
        if len(listed) > 1:
            raise InputError(f"`{ANY}` stands for generated shapes, and goes alone. To build on it, add --from {ANY}.")
        return []
    return list({folder.resolve(): folder for folder in map(find_object, listed)}.values())


def load_objects(source: ObjectSource, tables: int) -> list[PushObject]:
    """The objects to deal out to this many tables."""
    if isinstance(source, GeneratedShapes):
        return generate_shapes(min(tables, MOST_SHAPES), source.seed, source.sizes)
    return [load_object(folder) for folder in ([source] if isinstance(source, Path) else source)]
