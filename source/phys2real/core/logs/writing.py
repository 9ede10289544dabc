"""Writing push logs: a whole simulated episode at once, or a deployment's log row by row."""

import csv
import errno
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from phys2real.core.episode import NO_OBJECT, Episode
from phys2real.core.files import write_whole
from phys2real.core.logs.objects import HEIGHT, PUSHED, name_column, object_cells, object_columns, pose_columns
from phys2real.core.text import as_cell
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose

FORMAT_VERSION = 1
BELIEFS = ("prior", "ensemble", "com")
COLUMNS = (
    *("t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y", "episode", "step", "target_x", "target_y"),
    *("command_x", "command_y", "pusher_z", "force", "pose_age", "latency", "goal_x", "goal_y", "goal_yaw"),
    *(f"{belief}_{part}" for belief in BELIEFS for part in ("x", "y", "sigma_x", "sigma_y")),
    *("force_x", "force_y", "confidence", HEIGHT, "stop", "format_version"),
)
"""The columns that `deploy` writes, about every 20 ms. Beliefs are in the object's frame, and all else in the base
frame.

- `t`, `episode`: the arm's clock since the first push [s], and the trial's number.
- `object_*`, `pose_age`, `confidence`: the newest pose, its age [s], and a depth tracker's confidence from 0 to 1.
- `pusher_*`: the pusher's tip, and its height above the table.
- `force`, `force_x`, `force_y`: the magnitude and horizontal parts of its force [N].
- `step`, `target_*`, `latency`: the policy's last step, its target, and the time that it took to compute [s].
- `command_*`: what the arm was sent, after the safety limits. `goal_*`: the goal, as the tracker would report it.
- `prior_*`, `ensemble_*`, `com_*`: the prior, the adaptation ensemble's estimate, and the policy's belief.
- `stop`: the name of the stop, from the moment that it happens.
"""


def _goals(episode: Episode) -> Array | None:
    """The goal (n, 3) in each row."""
    if episode.goal is None:
        return None
    goals = np.tile(episode.goal, (len(episode.t), 1))
    for last, goal in reversed(episode.earlier_goals):
        goals[: last + 1] = goal
    return goals


def write_episode(path: Path, episode: Episode, number: int) -> None:
    """Write a simulated episode as a push log, with the ground truth in the columns `true_*`.

    Args:
        path: The file, which is written whole or not at all.
        episode: The episode.
        number: The value of the column `episode`.
    """
    rows = len(episode.t)
    parts = {
        ("t",): episode.t,
        ("object_x", "object_y", "object_yaw"): episode.pose,
        ("pusher_x", "pusher_y"): episode.rod,
        (HEIGHT,): episode.pusher_height,
        ("target_x", "target_y"): episode.target,
        ("goal_x", "goal_y", "goal_yaw"): _goals(episode),
        ("com_x", "com_y", "com_sigma_x", "com_sigma_y"): episode.belief,
        ("true_x", "true_y", "true_yaw"): episode.true_pose,
        ("true_com_x", "true_com_y"): None if episode.true_com is None else np.tile(episode.true_com, rows),
    }
    texts = {}
    if episode.pushed is not None:
        names = {NO_OBJECT: ""} | {index: as_cell(track.name) for index, track in enumerate(episode.objects)}
        texts[PUSHED] = [names[index] for index in episode.pushed]
    for index, track in enumerate(episode.objects):
        parts |= {pose_columns(index): track.pose, pose_columns(index, is_true=True): track.true_pose}
        texts[name_column(index)] = [as_cell(track.name)] * rows
    texts["episode"] = [str(number)] * rows
    texts["stop"] = [""] * (rows - 1) + [episode.stop.reason if episode.stop else ""]
    texts["format_version"] = [str(FORMAT_VERSION)] * rows
    known = {names: values.reshape(rows, -1) for names, values in parts.items() if values is not None}
    header = [name for names in known for name in names]
    numbers = "%.6f," * len(header)
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow([*header, *texts])
    for row, *cells in zip(np.hstack(list(known.values())).tolist(), *texts.values(), strict=True):
        content.write(numbers % tuple(row))
        writer.writerow(cells)
    write_whole(path, content.getvalue().encode())


class PushLogWriter:
    """Writes a new log while a trial runs. The file holds only whole rows, even if the disk fills up.

    Args:
        path: A file that does not exist yet.
        names: The name of every object on the table. With none, the log has no columns for several objects.
        pushed: The name of the one that the trial pushes.
    """

    def __init__(self, path: Path, names: Sequence[str] = (), pushed: str | None = None) -> None:
        self._names = names
        self._pushed = pushed
        self._columns = (*COLUMNS[:-1], *object_columns(len(names)), COLUMNS[-1])
        self._file = path.open("xb", buffering=0)
        self._append({name: name for name in self._columns})

    def write(self, row: Mapping[str, float | str], poses: Mapping[str, Pose | None] | None = None) -> None:
        """Append a row, with the `poses` of the objects that are seen now. A column that it lacks stays empty."""
        row = {**row, **object_cells(self._names, self._pushed, poses or {})}
        cells = {name: f"{value:.6f}" if isinstance(value, float) else value for name, value in row.items()}
        self._append({**cells, "format_version": FORMAT_VERSION})

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _append(self, row: Mapping[str, float | str]) -> None:
        text = io.StringIO()
        end = self._file.tell()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerow(row)
        line = text.getvalue().encode()
        if self._file.write(line) != len(line):
            self._file.seek(self._file.truncate(end))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
