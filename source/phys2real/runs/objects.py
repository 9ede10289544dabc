"""Opening the `[[objects]]` of a task: a `ConfiguredRun` for each, by the object's name."""

from pathlib import Path

from phys2real.core.errors import InputError
from phys2real.objects.model import OBJECT_FILE, built_in_objects
from phys2real.runs.run import ConfiguredRun
from phys2real.task.objects import ListedObject, overlapping_pair
from phys2real.task.protocol import START_YAWS


def open_objects(run: ConfiguredRun, given_object: object = None) -> dict[str, ConfiguredRun]:
    """Return the run with each of the objects that its task lists, in their order. It is empty if there are none.

    `run.protocol` has their starts, goals and prior files.

    Args:
        run: A run with its task applied.
        given_object: What the user gave as `--object`, if anything. It conflicts with a list of objects.

    Raises:
        InputError: A folder is missing, the run cannot push one of the objects, or two of them overlap at the start.
    """
    listed = run.protocol.objects
    if listed and given_object:
        raise InputError("The task file lists its [[objects]], so leave out --object (in Python, object=).")
    runs = {each.name: _with_listed_object(run, each) for each in listed}
    objects = {name: each.obj for name, each in runs.items()}
    open_yaws = [each.name for each in listed if len(each.start) == 2]
    for index in range(START_YAWS if open_yaws else 1):
        if pair := overlapping_pair(objects, run.protocol.object_starts(index)):
            is_by_yaw = any(name in open_yaws for name in pair)
            when = " at some of the yaws that they take in turn" if is_by_yaw else ""
            remedy = "Move them apart, or give each start a yaw" if is_by_yaw else "Move them apart; they may touch"
            raise InputError(f"The starts of {pair[0]} and {pair[1]} in [[objects]] overlap{when}. {remedy}.")
    return runs


def _with_listed_object(run: ConfiguredRun, listed: ListedObject) -> ConfiguredRun:
    folder = Path(listed.object)
    if not (folder / OBJECT_FILE).is_file() and listed.object not in built_in_objects():
        raise InputError(
            f"The task file lists {listed.name} in [[objects]], but {listed.object!r:.300} is not an object's folder. "
            f"As its `object`, give a folder from `import` or `scan`, relative to the task file, or one of: "
            f"{', '.join(built_in_objects())}."
        )
    return run.with_object(listed.object)
