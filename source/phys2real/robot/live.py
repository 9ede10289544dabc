"""The view of a running trial."""

import math
import sys

from rich.live import Live
from rich.table import Table

from phys2real.geometry.poses import Pose, pose_error
from phys2real.methods.controller import Controller
from phys2real.robot.messages import Status
from phys2real.terminal import console, note

PLAIN_SECONDS = 4.0


class LiveView:
    """On a terminal its own thread redraws it, so that a slow terminal delays nothing. Elsewhere it prints lines."""

    def __init__(self, title: str, controller: Controller, goal: Pose) -> None:
        self._title, self._controller, self._goal = title, controller, goal
        self._rows: list[tuple[str, str]] = []
        self._printed_at = -math.inf
        self._live = Live(console=console(), get_renderable=self._table, transient=True, redirect_stdout=False)

    def __enter__(self) -> "LiveView":
        if sys.stderr.isatty():
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def show(self, status: Status) -> None:
        controller, (distance, angle) = self._controller, pose_error(status.pose, self._goal)
        self._rows = [
            (self._title, f"{status.phase}, {status.time:.1f} s, {status.force:.0f} N"),
            ("pose error", f"{100 * distance:.1f} cm, {math.degrees(angle):.0f}°"),
            ("CoM: prior", str(controller.prior)),
        ]
        if controller.ensemble_belief is not None:
            self._rows += [("CoM: ensemble", str(controller.ensemble_belief))]
        if controller.method in ("fused", "filter"):
            verdict = ", against the prior" if controller.prior_is_contradicted else ""
            self._rows += [(f"CoM: {controller.method}", f"{controller.belief}{verdict}")]
        if not self._live.is_started and status.wants_target and status.time >= self._printed_at + PLAIN_SECONDS - 0.01:
            self._printed_at = status.time
            note(f"  {status.time:4.1f} s  pose error {self._rows[1][1]}  CoM {controller.belief}")

    def _table(self) -> Table:
        table = Table.grid(padding=(0, 3))
        for row in self._rows:
            table.add_row(*row)
        table.caption, table.caption_justify = "Ctrl-C stops the arm.", "left"
        return table
