"""Opening the `[[objects]]` of a task: a `ConfiguredRun` for each, by the object's name."""

import os
from pathlib import Path

import numpy as np
import shapely

from phys2real.core.errors import InputError
from phys2real.geometry.poses import Pose, to_base_frame
from phys2real.objects.model import OBJECT_FILE, built_in_objects
from phys2real.runs.run import ConfiguredRun
from phys2real.task.goals import footprint_at
from phys2real.task.objects import ListedObject, overlapping_pair
from phys2real.task.protocol import START_YAWS


def open_objects(run: ConfiguredRun, given_object: object = None) -> dict[str, ConfiguredRun]:
    """Return the run with each of the objects that its task lists, in their order. It is empty if there are none.

    `run.protocol` has their starts, goals and prior files.

    Args:
        run: A run with its task applied.
        given_object: What the user gave as `--object`, if anything. It conflicts with a list of objects.

    Raises:
        InputError: A folder is missing, the run cannot push one of the objects, or a start is impossible.
    """
    listed = run.protocol.objects
    if listed and given_object:
        raise InputError("The task file lists its [[objects]], so leave out --object (in Python, object=).")
    runs = {each.name: _with_listed_object(run, each) for each in listed}
    objects = {name: each.obj for name, each in runs.items()}
    has_open_yaws = any(len(each.start) == 2 for each in listed)
    trials = [run.protocol.object_starts(index) for index in range(START_YAWS if has_open_yaws else 1)]
    for starts in trials:
        for name, start in starts.items():
            _require_place(runs[name], name, start)
        if pair := overlapping_pair(objects, starts):
            is_by_yaw = not all(overlapping_pair(objects, {name: each[name] for name in pair}) for each in trials)
            when = " at some of the yaws that they take in turn" if is_by_yaw else ""
            remedy = "Move them apart, or give each start a yaw" if is_by_yaw else "Move them apart; they may touch"
            raise InputError(f"The starts of {pair[0]} and {pair[1]} in [[objects]] overlap{when}. {remedy}.")
    return runs


def _require_place(run: ConfiguredRun, name: str, start: Pose) -> None:
    """Refuse a start that is off the table, or on an obstacle."""
    centroid = to_base_frame(np.array(run.obj.centroid[:2]), np.array(start))
    if (table := run.surroundings.table) and not shapely.contains_xy(shapely.Polygon(table), *centroid):
        raise InputError(f"The start of {name} in [[objects]] is not on the table. Move it, or correct `table`.")
    footprint = footprint_at(run.obj, start)
    if any(footprint.intersects(shapely.Polygon(each.polygon)) for each in run.surroundings.obstacles):
        raise InputError(f"The start of {name} in [[objects]] touches an obstacle. Move one of them.")


def _with_listed_object(run: ConfiguredRun, listed: ListedObject) -> ConfiguredRun:
    folder = Path(listed.object)
    is_folder = os.path.isfile(folder / OBJECT_FILE)  # noqa: PTH113 (pathlib raises for too long a name)
    if not is_folder and listed.object not in built_in_objects():
        raise InputError(
            f"The task file lists {listed.name} in [[objects]], but {listed.object!r:.300} is not an object's folder. "
            f"As its `object`, give a folder from `import` or `scan`, relative to the task file, or one of: "
            f"{', '.join(built_in_objects())}."
        )
    return run.with_object(listed.object)
