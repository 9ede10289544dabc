"""Training the domain randomisation baseline (`dr`) in a second process, while the first one trains the teacher.

One phase cannot keep even two CPU cores busy, and the two learners share nothing, so the weights are the same either
way. This module holds both ends: `baseline_process` starts the child, and `main` is the child's program.
"""

import _thread
import json
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from phys2real.core.errors import Phys2RealError
from phys2real.core.plugins import passing_on_output
from phys2real.core.processes import child, inherited_pipes
from phys2real.runs.info import Phase
from phys2real.runs.run import Run

if TYPE_CHECKING:
    from phys2real.learning.phases import Reporter, TrainingSession

WORTH_A_PROCESS = {"planar": 100_000, "isaaclab": 1_000}
"""For each engine: the number of environments times iterations that take as long as a process takes to start."""


def is_worthwhile(run: Run, iterations_left: dict[str, int]) -> bool:
    """Whether a second process would save time, given the iterations that are left of each phase, by its name."""

    def work(learner: str) -> float:
        phases = (phase for phase in run.info.phases if phase.learner == learner)
        return sum(iterations_left[phase.name] * phase.num_envs / WORTH_A_PROCESS[phase.engine] for phase in phases)

    return len(os.sched_getaffinity(0)) > 1 and min(work("teacher"), work("dr")) >= 1


class BaselineProcess:
    """The parent's handle on the child. If the child dies without a message, the parent trains its phases itself."""

    def __init__(self, pipe: Connection, run: Run, report: "Reporter") -> None:
        """Listen to a child.

        Args:
            pipe: The parent's end of the pipe.
            run: The run that both processes train.
            report: Called with the child's progress.
        """
        self._pipe = pipe
        self._report = report
        self._phases = {phase.name: phase for phase in run.info.phases}

    def relay(self, until_finished: bool = False) -> None:
        """Pass on the child's progress, its errors, and whatever a user's terms have printed in it."""
        while self._pipe.poll(None if until_finished else 0):
            try:
                message = json.loads(self._pipe.recv_bytes())
            except (EOFError, ConnectionError):
                return
            if "error" in message:
                raise Phys2RealError(message["error"])
            if "printed" in message:
                sys.stderr.write(message["printed"])
            else:
                self._report(self._phases[message["phase"]], message["done"], message["success"])


@contextmanager
def baseline_process(run: Run, session: "TrainingSession") -> Iterator[BaselineProcess]:
    """Start the child. It saves a checkpoint and exits when the block ends, or when this process dies."""
    ours, theirs = multiprocessing.Pipe()
    with child(__name__, theirs), ours:
        # The child needs our `sys.path` to find a user's terms.
        order = {"folder": str(run.folder.resolve()), "logger": session.logger, "path": sys.path}
        ours.send_bytes(json.dumps(order).encode())
        yield BaselineProcess(ours, run, session.report)


def main() -> None:
    """Train the baseline's phases of the run that the parent names."""
    (pipe,) = inherited_pipes()
    order = json.loads(pipe.recv_bytes())
    sys.path[:] = order["path"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_interrupt_once_closed, args=[pipe], daemon=True).start()

    # Imported only now, so that a request to stop need not wait for torch to load.
    from phys2real.learning.phases import TrainingSession, train_learner

    def send(**message: object) -> None:
        pipe.send_bytes(json.dumps(message).encode())

    def report(phase: Phase, done: int, success: float | None) -> None:
        send(phase=phase.name, done=done, success=success)

    try:
        with passing_on_output(lambda text: send(printed=text)):
            run = Run.open(order["folder"], finished=False)
            train_learner(run, "dr", TrainingSession("cpu", report, order["logger"]))
    except Phys2RealError as error:
        send(error=str(error))


def _interrupt_once_closed(pipe: Connection) -> None:
    pipe.poll(None)
    _thread.interrupt_main(signal.SIGTERM)


if __name__ == "__main__":
    main()
