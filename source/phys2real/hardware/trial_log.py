"""The logs that the arm's process writes while a trial runs."""

import math
from contextlib import suppress

from phys2real.core.logs.writing import PushLogWriter
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array, Point
from phys2real.hardware.arm_control import CLOCK_TOLERANCE
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.messages import PolicyReply, RunTrial
from phys2real.hardware.progress import GoalProgress

ROW_SECONDS = 0.02
"""The time between two rows of a log, unless a new target or a stop calls for one sooner [s]."""


class TrialLog:
    """Writes a trial's two logs as it runs: the approach, and the pushing. Each counts `t` from its own start.

    Args:
        server: Each row holds what this read at its last tick.
        request: Gives the logs' paths.
        progress: Gives the current goal.
    """

    def __init__(self, server: ArmServer, request: RunTrial, progress: GoalProgress) -> None:
        self._server = server
        self._request = request
        self._progress = progress
        self._pushed = server.name_of(request.pushed)
        is_named = request.pushed is not None or len(server.poses) > 1
        names = self._names = list(dict.fromkeys([*server.poses, self._pushed])) if is_named else []
        self._approach = PushLogWriter(request.folder.approach_log(request.number), names, self._pushed)
        self._pushing = PushLogWriter(request.folder.log(request.number), names, self._pushed)
        self._current = self._approach
        self._began = 0.0
        self._written_at = -math.inf
        self._step_columns: dict[str, float] = {}

    def begin_approach(self) -> None:
        """Count the approach's time from now."""
        self._began = self._server.state.time

    def begin_pushing(self) -> None:
        """Write into the push log from now on."""
        self._current = self._pushing
        self._began = self._server.state.time
        self._written_at = -math.inf

    def note_step(self, step: int, target: Point, latency: float, reply: PolicyReply) -> None:
        """Set the columns that change only when the policy gives a target.

        Args:
            step: The number of targets before this one.
            target: The target, in the base frame [m].
            latency: The time from the observation to the target [s].
            reply: Holds the beliefs about the centre of mass.
        """
        columns = {"step": step, "target_x": target[0], "target_y": target[1], "latency": latency}
        for name, belief in (("prior", reply.prior), ("ensemble", reply.ensemble), ("com", reply.com)):
            if belief is not None:
                columns[f"{name}_x"], columns[f"{name}_y"] = belief.mean
                columns[f"{name}_sigma_x"], columns[f"{name}_sigma_y"] = belief.sigma
        self._step_columns = columns

    def note_waiting(self, position: Array) -> None:
        """Log the point (2,) at which the pusher waits, in place of the target that it gave up."""
        if self._step_columns:
            self._step_columns["target_x"], self._step_columns["target_y"] = position.tolist()

    def write(self, command: Array, *, at_once: bool = False, stop: str = "") -> None:
        """Add a row if one is due. Raises `Stop` if it cannot be written.

        Args:
            command: (3,): the last commanded position of the pusher's tip [m].
            at_once: Add the row even if none is due.
            stop: The name of the stop condition, once the arm is halting.
        """
        state = self._server.state
        poses = self._server.monitors[self._pushed]
        is_due = state.time - self._written_at >= ROW_SECONDS - CLOCK_TOLERANCE
        if not (at_once or is_due):
            return
        row: dict[str, float | str] = {
            "t": round(state.time - self._began, 3),
            "episode": self._request.number,
            "pose_age": state.time - poses.seen_at,
            "stop": stop,
            **self._step_columns,
        }
        row["pusher_x"], row["pusher_y"], row["pusher_z"] = state.tip.tolist()
        if self._server.senses_force:
            row["force"] = math.hypot(*state.force)
            row["force_x"], row["force_y"] = state.force[:2].tolist()
        row["command_x"], row["command_y"] = command[:2].tolist()
        row["goal_x"], row["goal_y"], row["goal_yaw"] = self._progress.goal_for(poses.pose)
        if poses.confidence is not None:
            row["confidence"] = poses.confidence
        seen = {
            name: monitor.pose
            for name, monitor in self._server.monitors.items()
            if monitor.is_seen and state.time - monitor.arrived_at <= self._server.cell.limits.pose_timeout
        }
        if (pose := seen.get(self._pushed)) is not None:
            row["object_x"], row["object_y"], row["object_yaw"] = pose
        if self._names:
            row["pusher_height"] = self._server.tip_height
        self._written_at = state.time
        try:
            self._current.write(row, seen)
        except OSError as error:
            raise Stop("log_error", f"Cannot write the log ({error}). Free some disk space.") from None

    def close(self) -> None:
        """Close both files, even on a full disk."""
        for log in (self._approach, self._pushing):
            with suppress(OSError):
                log.close()
