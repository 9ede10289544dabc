"""Training the baseline in a second process, beside the teacher. One phase cannot keep even two cores busy."""

import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from phys2real.core.errors import Phys2RealError
from phys2real.core.processes import child
from phys2real.learning.phases import Reporter, Session
from phys2real.runs.run import Run

WORTH_A_PROCESS = {"planar": 100_000, "isaaclab": 1_000}
"""For each engine, the environments times iterations that take as long as a process does to start."""


def is_worthwhile(run: Run, iterations_left: dict[str, int]) -> bool:
    def work(learner: str) -> float:
        phases = (phase for phase in run.info.phases if phase.learner == learner)
        return sum(iterations_left[phase.name] * phase.num_envs / WORTH_A_PROCESS[phase.engine] for phase in phases)

    return len(os.sched_getaffinity(0)) > 1 and min(work("teacher"), work("dr")) >= 1


class BaselineProcess:
    """The second process. Should it fail without a word, its phases are left unfinished, for this one to train."""

    def __init__(self, pipe: Connection, run: Run, report: Reporter) -> None:
        self._pipe = pipe
        self._report = report
        self._phases = {phase.name: phase for phase in run.info.phases}

    def relay(self, until_finished: bool = False) -> None:
        """Pass on the progress that it has made, and what a user's terms have printed in it."""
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
def baseline_process(run: Run, session: Session) -> Iterator[BaselineProcess]:
    """The process saves and ends when this block does, or when this process dies."""
    ours, theirs = multiprocessing.Pipe()
    with child("phys2real.learning.baseline_process", theirs), ours:
        # It gets this process's search path, on which a user's terms were found.
        order = {"folder": str(run.folder.resolve()), "logger": session.logger, "path": sys.path}
        ours.send_bytes(json.dumps(order).encode())
        yield BaselineProcess(ours, run, session.report)
