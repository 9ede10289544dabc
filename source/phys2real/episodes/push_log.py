"""The push log: a CSV file that is whole after every row."""

import csv
import io
import os
from collections.abc import Mapping
from pathlib import Path

FORMAT_VERSION = 1
BELIEFS = ("prior", "ensemble", "com")
COLUMNS = (
    *("t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y", "episode", "step", "target_x", "target_y"),
    *("command_x", "command_y", "pusher_z", "force", "pose_age", "latency", "goal_x", "goal_y", "goal_yaw"),
    *(f"{belief}_{part}" for belief in BELIEFS for part in ("x", "y", "sigma_x", "sigma_y")),
    *("stop", "format_version"),
)


class PushLog:
    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        self._append({name: name for name in COLUMNS})

    def write(self, row: Mapping[str, float | str]) -> None:
        """A column that is left out stays empty."""
        cells = {name: f"{value:.6f}" if isinstance(value, float) else value for name, value in row.items()}
        self._append({**cells, "format_version": FORMAT_VERSION})

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _append(self, row: Mapping[str, float | str]) -> None:
        text, end = io.StringIO(), self._file.tell()
        csv.DictWriter(text, COLUMNS, lineterminator="\n").writerow(row)
        line = text.getvalue().encode()
        if self._file.write(line) != len(line):
            self._file.seek(self._file.truncate(end))
            raise OSError("the disk is full")
