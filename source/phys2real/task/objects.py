"""`[[objects]]` in the task file: several objects on one table, each with a start and a goal.

Units are metres and radians, and poses are in the robot's base frame. `runs.objects.open_objects` opens their folders.
"""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from phys2real.core.episode import MAX_OBJECTS
from phys2real.core.errors import InputError
from phys2real.core.files import Record
from phys2real.core.text import one_line
from phys2real.geometry.arrays import Point
from phys2real.geometry.poses import Pose
from phys2real.objects.model import OBJECT_FILE, PushObject, built_in_objects
from phys2real.task.goals import Goal, Region, footprint_at

MAX_NAME_LENGTH = 64
ALLOWED_OVERLAP = 0.001
"""Objects that overlap by no more than this count as touching [m]."""

type PoseOrPosition = Annotated[tuple[float, ...], Field(min_length=2, max_length=3)]


def _checked_name(name: str) -> str:
    if not 0 < len(name.strip()) <= MAX_NAME_LENGTH or one_line(name) != name:
        raise ValueError(f"give a name of 1 to {MAX_NAME_LENGTH} characters, on one line")
    return name.strip()


def _checked_region(corners: Any) -> tuple[Point, ...]:
    try:
        return Region(corners).corners
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None


class ListedObject(Record):
    """One section `[[objects]]`. An object with neither a goal nor a region is to be left where it is."""

    object: str = Field(min_length=1)
    """The object's folder, or the name of a built-in object. If it is left out, it is `name`."""
    name: Annotated[str, AfterValidator(_checked_name)]
    """What messages, logs and reports call the object. If it is left out, it is the folder's name."""
    start: PoseOrPosition
    """The start pose, or a position at which the yaw varies from trial to trial."""
    goal: PoseOrPosition | None = None
    """The goal pose, or a position at which any yaw will do."""
    region: Annotated[tuple[Point, ...], BeforeValidator(_checked_region)] | None = None
    """In place of `goal`: the corners of a polygon that all of the object must end within."""
    prior: str | None = None
    """A prior file for the object's centre of mass."""

    @model_validator(mode="before")
    @classmethod
    def _with_object_and_name(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        given = content.get("object", content.get("name"))
        if not isinstance(given, str):
            return content
        folder_name = PurePath(given).name or given
        return {"name": folder_name, **content} if "object" in content else {**content, "object": given}

    @model_validator(mode="after")
    def _has_one_goal(self) -> Self:
        if self.goal is not None and self.region is not None:
            raise ValueError(f"{self.name} has both a goal and a region; give one of them")
        return self

    @property
    def wanted(self) -> Goal | None:
        """The goal or the region, or None if the object is to be left where it is."""
        return self.goal if self.region is None else Region(self.region)  # type: ignore[return-value]

    def relative_to(self, folder: Path) -> Self:
        """Return the section with its paths taken from `folder`, which holds the task file."""

        def located(path: str) -> Path:
            return folder / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)

        path = located(self.object)
        is_built_in = self.object in built_in_objects() and not (path / OBJECT_FILE).is_file()
        source = built_in_objects()[self.object] if is_built_in else path
        prior = self.prior and str(located(self.prior))
        return self.model_copy(update={"object": str(source), "prior": prior})


def _is_a_short_list(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        raise ValueError("they must be a list; head each one with [[objects]]")
    if len(given) > MAX_OBJECTS:
        raise ValueError(f"{len(given):,} are listed; list at most {MAX_OBJECTS}")
    return given


def _with_distinct_names(objects: tuple[ListedObject, ...]) -> tuple[ListedObject, ...]:
    for one, other in itertools.combinations(objects, 2):
        if one.name == other.name:
            raise ValueError(f"two are called {one.name}; give each its own `name`, and its folder as `object`")
    return objects


type ListedObjects = Annotated[
    tuple[ListedObject, ...], BeforeValidator(_is_a_short_list), AfterValidator(_with_distinct_names)
]


def mistakes_in_objects(objects: Sequence[ListedObject]) -> Iterator[str]:
    """Yield each reason to refuse the list that shows without the objects' shapes, as a clause with the remedy."""
    if all(each.wanted is None for each in objects):
        yield "none of the [[objects]] has a goal or a region; give one to at least one of them"
    for each in objects:
        for key, pose in {"start": each.start, "goal": each.goal or (0.0, 0.0)}.items():
            if (reach := math.hypot(*pose[:2])) > 3.0:
                yield f"the {key} of {each.name} is {reach:.4g} m from the base; give metres"
            if len(pose) == 3 and abs(pose[2]) > math.tau + 0.01:
                yield f"the yaw in the {key} of {each.name} is more than a turn; give radians"


def overlapping_pair(objects: Mapping[str, PushObject], poses: Mapping[str, Pose]) -> tuple[str, str] | None:
    """The names of two objects that overlap at these poses, seen from above, or None. Objects may touch."""
    cores = {name: footprint_at(objects[name], pose).buffer(-ALLOWED_OVERLAP / 2) for name, pose in poses.items()}
    pairs = itertools.combinations(cores, 2)
    return next(((one, other) for one, other in pairs if cores[one].intersects(cores[other])), None)
