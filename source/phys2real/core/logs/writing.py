"""Writing push logs: a whole simulated episode at once, or a deployment's log row by row."""

import csv
import errno
import io
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from phys2real.core.episode import Episode
from phys2real.core.files import write_whole
from phys2real.geometry.arrays import Array

FORMAT_VERSION = 1
BELIEFS = ("prior", "ensemble", "com")
COLUMNS = (
    *("t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y", "episode", "step", "target_x", "target_y"),
    *("command_x", "command_y", "pusher_z", "force", "pose_age", "latency", "goal_x", "goal_y", "goal_yaw"),
    *(f"{belief}_{part}" for belief in BELIEFS for part in ("x", "y", "sigma_x", "sigma_y")),
    *("force_x", "force_y", "confidence", "stop", "format_version"),
)
"""The columns that `deploy` writes, about every 20 ms. Beliefs are in the object's frame, and all else in the base
frame.

- `t`, `episode`: the arm's clock since the first push [s], and the trial's number.
- `object_*`, `pose_age`, `confidence`: the newest pose, its age [s], and a depth tracker's confidence from 0 to 1.
- `pusher_*`: the pusher's tip. `force`, `force_x`, `force_y`: the magnitude and horizontal parts of its force [N].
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
        ("target_x", "target_y"): episode.target,
        ("goal_x", "goal_y", "goal_yaw"): _goals(episode),
        ("com_x", "com_y", "com_sigma_x", "com_sigma_y"): episode.belief,
        ("true_x", "true_y", "true_yaw"): episode.true_pose,
        ("true_com_x", "true_com_y"): None if episode.true_com is None else np.tile(episode.true_com, rows),
    }
    known = {names: values.reshape(rows, -1) for names, values in parts.items() if values is not None}
    header = [name for names in known for name in names]
    numbers = ",".join(["%.6f"] * len(header))
    stops = [""] * (rows - 1) + [episode.stop.reason if episode.stop else ""]
    lines = [",".join([*header, "episode", "stop", "format_version"])]
    for row, stop in zip(np.hstack(list(known.values())).tolist(), stops, strict=True):
        lines.append(f"{numbers % tuple(row)},{number},{stop},{FORMAT_VERSION}")
    write_whole(path, "\n".join([*lines, ""]).encode())


class PushLogWriter:
    """Writes a new log while a trial runs. The file holds only whole rows, even if the disk fills up."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        self._append({name: name for name in COLUMNS})

    def write(self, row: Mapping[str, float | str]) -> None:
        """Append a row. A column that `row` lacks stays empty."""
        cells = {name: f"{value:.6f}" if isinstance(value, float) else value for name, value in row.items()}
        self._append({**cells, "format_version": FORMAT_VERSION})

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _append(self, row: Mapping[str, float | str]) -> None:
        text = io.StringIO()
        end = self._file.tell()
        csv.DictWriter(text, COLUMNS, lineterminator="\n").writerow(row)
        line = text.getvalue().encode()
        if self._file.write(line) != len(line):
            self._file.seek(self._file.truncate(end))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
