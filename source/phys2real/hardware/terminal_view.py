"""A running trial, as the terminal shows it."""

import math
import sys

from rich.live import Live
from rich.table import Table

from phys2real.control.controller import Controller
from phys2real.core.terminal import console, note
from phys2real.geometry.poses import pose_error
from phys2real.hardware.messages import TrialStatus

PLAIN_LINE_SECONDS = 4.0
"""If the output is not a terminal, a line is printed this often [s]."""
_STEP_JITTER = 0.01  # a control step may come this much before its time [s]


class TerminalView:
    """Shows a running trial's pose error and beliefs. A thread redraws it, so a slow terminal delays nothing.

    If the output is not a terminal, it prints a line now and then.
    """

    def __init__(self, title: str, controller: Controller) -> None:
        self._title = title
        self._controller = controller
        self._rows: list[tuple[str, str]] = []
        self._printed_at = -math.inf
        self._live = Live(console=console(), get_renderable=self._table, transient=True, redirect_stdout=False)

    def __enter__(self) -> "TerminalView":
        if sys.stderr.isatty():
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def show(self, status: TrialStatus) -> None:
        """Show how the trial stands, and what the controller now believes."""
        distance, angle = pose_error(status.pose, status.goal)
        error = f"{100 * distance:.1f} cm, {math.degrees(angle):.0f}°"
        is_probing = status.phase == "pushing" and self._controller.is_probing
        phase = "probing" if is_probing else status.phase
        self._rows = [
            (self._title, f"{phase}, {status.time:.1f} s, {status.force:.0f} N"),
            ("pose error", error),
            *self._belief_rows(),
        ]
        is_line_due = status.wants_target and status.time >= self._printed_at + PLAIN_LINE_SECONDS - _STEP_JITTER
        if is_line_due and not self._live.is_started:
            self._printed_at = status.time
            note(
                f"  {status.time:4.1f} s  pose error {error}  CoM {self._controller.belief}"
                + "  (probing)" * is_probing
            )

    def _belief_rows(self) -> list[tuple[str, str]]:
        """The prior, the adaptation ensemble's estimate if there is one, and the method's belief if that differs."""
        controller = self._controller
        ensemble = controller.ensemble_belief
        belief = controller.belief
        rows = [("CoM: prior", str(controller.prior))]
        if ensemble is not None:
            rows.append(("CoM: ensemble", str(ensemble)))
        if belief not in (controller.prior, ensemble):
            verdict = ", against the prior" if controller.prior_is_contradicted else ""
            rows.append((f"CoM: {controller.method}", f"{belief}{verdict}"))
        return rows

    def _table(self) -> Table:
        table = Table.grid(padding=(0, 3))
        table.caption = "Ctrl-C stops the arm."
        table.caption_justify = "left"
        for row in self._rows:
            table.add_row(*row)
        return table
