"""The columns of a push log for several objects, and for a pusher that lifts.

- `object1_name`, `object1_x`, `object1_y`, `object1_yaw`, then `object2_*` and so on: every object on the table.
- `object_name`: the one that is being pushed, whose pose is also in `object_x`, `object_y` and `object_yaw`.
- `pusher_height`: the height of the pusher's tip above the table [m].
"""

from collections.abc import Mapping, Sequence

import numpy as np

from phys2real.core.episode import MAX_OBJECTS, NO_OBJECT, ObjectTrack
from phys2real.core.text import as_cell
from phys2real.geometry.arrays import Array

PUSHED = "object_name"
HEIGHT = "pusher_height"


def name_column(index: int) -> str:
    """The column with the name of object number `index`, counted from 0."""
    return f"object{index + 1}_name"


def pose_columns(index: int, *, is_true: bool = False) -> tuple[str, ...]:
    """The columns with the tracked pose of object number `index`, counted from 0, or with its true pose."""
    return tuple(f"object{index + 1}_{'true_' if is_true else ''}{part}" for part in ("x", "y", "yaw"))


NAME_COLUMNS = (PUSHED, *map(name_column, range(MAX_OBJECTS)))
POSE_COLUMNS = tuple(column for index in range(MAX_OBJECTS) for column in pose_columns(index))
TRUE_POSE_COLUMNS = tuple(column for index in range(MAX_OBJECTS) for column in pose_columns(index, is_true=True))


def object_columns(count: int) -> tuple[str, ...]:
    """The columns of names and tracked poses in a log of `count` objects."""
    listed = (column for index in range(count) for column in (name_column(index), *pose_columns(index)))
    return (PUSHED, *listed) if count else ()


def object_cells(
    names: Sequence[str], pushed: str | None, poses: Mapping[str, Sequence[float] | Array | None]
) -> dict[str, float | str]:
    """One row's cells in the `object_columns`.

    Args:
        names: All the objects, in the log's order.
        pushed: The one that is being pushed, if any.
        poses: The pose of each object that is seen now.
    """
    cells: dict[str, float | str] = {PUSHED: as_cell(pushed or "")} if names else {}
    for index, name in enumerate(names):
        cells[name_column(index)] = as_cell(name)
        if (pose := poses.get(name)) is not None:
            cells.update(zip(pose_columns(index), map(float, pose), strict=True))
    return cells


def object_tracks(
    numbers: Mapping[str, Array], texts: Sequence[str]
) -> tuple[tuple[ObjectTrack, ...], np.ndarray | None]:
    """An episode's `objects` and `pushed`, from its columns. They are empty and None if the log names no object.

    A pose without a name takes the only name in its column, or else is called after the column, as in `object2`.
    If the log lists no objects, an empty `object_name` means the one above, as in a merged column.

    Args:
        numbers: (n,) each: the columns by their names. Those of `NAME_COLUMNS` hold indices into `texts`, or NaN.
        texts: The names in the log.
    """
    if not any(np.isfinite(numbers[column]).any() for column in NAME_COLUMNS if column in numbers):
        return (), None
    unknown = np.full(len(numbers["t"]), np.nan)

    def stacked(columns: Sequence[str]) -> Array:
        return np.column_stack([numbers.get(column, unknown) for column in columns])

    tracks: dict[int, ObjectTrack] = {}
    texts = list(texts)

    def track_of(code: float) -> ObjectTrack:
        pose = np.full((len(unknown), 3), np.nan)
        return tracks.setdefault(int(code), ObjectTrack(texts[int(code)], pose))

    for index in range(MAX_OBJECTS):
        codes, poses = numbers.get(name_column(index), unknown), stacked(pose_columns(index))
        named = np.unique(codes[np.isfinite(codes)])
        if (lacks_name := np.isnan(codes) & np.isfinite(poses).all(axis=1)).any():
            texts.append(f"object{index + 1}")
            codes = np.where(lacks_name, named[0] if len(named) == 1 else len(texts) - 1, codes)
        for code in np.unique(codes[np.isfinite(codes)]):
            track_of(code).pose[codes == code] = poses[codes == code]
            if np.isfinite(true_pose := stacked(pose_columns(index, is_true=True))).any():
                tracks[int(code)] = tracks[int(code)]._replace(true_pose=true_pose)
    pushed = np.full(len(unknown), NO_OBJECT)
    codes = numbers.get(PUSHED, unknown)
    if not tracks:
        known = np.flatnonzero(np.isfinite(codes))
        codes = codes[known[(np.searchsorted(known, np.arange(len(codes)), side="right") - 1).clip(min=0)]]
    for code in np.unique(codes[np.isfinite(codes)]):
        track_of(code).pose[codes == code] = stacked(("object_x", "object_y", "object_yaw"))[codes == code]
        pushed[codes == code] = list(tracks).index(int(code))
    return tuple(tracks.values()), pushed
