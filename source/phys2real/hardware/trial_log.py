"""Writing a trial's two logs as it runs: one of the approach, and one of the pushing."""

import math
from contextlib import suppress

from phys2real.core.logs.writing import PushLog
from phys2real.geometry.arrays import Array
from phys2real.hardware.goals import GoalProgress
from phys2real.hardware.hardware import CLOCK_TOLERANCE, Hardware
from phys2real.hardware.messages import Answer, RunTrial
from phys2real.hardware.safety import Stop
from phys2real.objects.model import Point

ROW_SECONDS = 0.02
"""The time between two rows, unless a new target or a stop calls for one sooner."""


class TrialLog:
    """Writes what `hardware` read at its last tick. Each log's `t` counts from the start of its phase."""

    def __init__(self, hardware: Hardware, request: RunTrial, progress: GoalProgress) -> None:
        self._progress = progress
        self._hardware = hardware
        self._request = request
        self._approach = PushLog(request.folder.approach_log(request.number))
        self._pushing = PushLog(request.folder.log(request.number))
        self._current = self._approach
        self._began = 0.0
        self._written_at = -math.inf
        self._step_columns: dict[str, float] = {}

    def begin_approach(self) -> None:
        """Count the approach's time from now."""
        self._began = self._hardware.state.time

    def begin_pushing(self) -> None:
        """Write into the push log from now on."""
        self._current = self._pushing
        self._began = self._hardware.state.time
        self._written_at = -math.inf

    def note_step(self, step: int, target: Point, latency: float, answer: Answer) -> None:
        """Set the columns that change only when a target comes."""
        columns = {"step": step, "target_x": target[0], "target_y": target[1], "latency": latency}
        for name, belief in (("prior", answer.prior), ("ensemble", answer.ensemble), ("com", answer.com)):
            if belief is not None:
                columns[f"{name}_x"], columns[f"{name}_y"] = belief.mean
                columns[f"{name}_sigma_x"], columns[f"{name}_sigma_y"] = belief.sigma
        self._step_columns = columns

    def note_waiting(self, position: Array) -> None:
        """The rod has given up its target, and waits at this point (2,)."""
        if self._step_columns:
            self._step_columns["target_x"], self._step_columns["target_y"] = position.tolist()

    def write(self, command: Array, *, at_once: bool = False, stop: str = "") -> None:
        """Add a row if one is due, or `at_once`. `command` (3,) is where the rod's tip was last told to be."""
        state = self._hardware.state
        watch = self._hardware.watch
        is_due = state.time - self._written_at >= ROW_SECONDS - CLOCK_TOLERANCE
        if not (at_once or is_due):
            return
        row: dict[str, float | str] = {
            "t": round(state.time - self._began, 3),
            "episode": self._request.number,
            "force": math.hypot(*state.force),
            "pose_age": state.time - watch.seen_at,
            "stop": stop,
            **self._step_columns,
        }
        row["pusher_x"], row["pusher_y"], row["pusher_z"] = state.tip.tolist()
        row["force_x"], row["force_y"] = state.force[:2].tolist()
        row["command_x"], row["command_y"] = command[:2].tolist()
        row["goal_x"], row["goal_y"], row["goal_yaw"] = self._progress.goal_for(watch.pose)
        if watch.confidence is not None:
            row["confidence"] = watch.confidence
        is_fresh = state.time - watch.arrived_at <= self._hardware.cell.limits.pose_timeout
        if watch.pose is not None and watch.is_seen and is_fresh:
            row["object_x"], row["object_y"], row["object_yaw"] = watch.pose
        self._written_at = state.time
        try:
            self._current.write(row)
        except OSError as error:
            raise Stop("log_error", f"Cannot write the log ({error}). Free some disk space.") from None

    def close(self) -> None:
        """Close both files, even on a full disk."""
        for log in (self._approach, self._pushing):
            with suppress(OSError):
                log.close()
