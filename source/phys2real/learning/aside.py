"""Training the baseline in a second process, beside the teacher. One phase cannot keep even two cores busy."""

import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from phys2real.children import child
from phys2real.errors import Phys2RealError
from phys2real.runs.run import Phase, Run

type Reporter = Callable[[Phase, int, float | None], None]
"""Gets a phase, its iterations done and its latest success rate."""

WORTH_A_PROCESS = {"planar": 100_000, "isaaclab": 1_000}
"""Environments times iterations that take as long as a process does to start."""


def is_worthwhile(run: Run, iterations_left: dict[str, int]) -> bool:
    def work(learner: str) -> float:
        phases = (phase for phase in run.info.phases if phase.learner == learner)
        return sum(iterations_left[phase.name] * phase.num_envs / WORTH_A_PROCESS[phase.engine] for phase in phases)

    return len(os.sched_getaffinity(0)) > 1 and min(work("teacher"), work("dr")) >= 1


class Aside:
    """Should the process fail without a word, its phases are simply left unfinished, for this one to train."""

    def __init__(self, pipe: Connection, run: Run, report: Reporter) -> None:
        self._pipe, self._report = pipe, report
        self._phases = {phase.name: phase for phase in run.info.phases}

    def relay(self, until_finished: bool = False) -> None:
        """Pass on the progress that it has made."""
        while self._pipe.poll(None if until_finished else 0):
            try:
                message = json.loads(self._pipe.recv_bytes())
            except (EOFError, ConnectionError):
                return
            if "error" in message:
                raise Phys2RealError(message["error"])
            self._report(self._phases[message["phase"]], message["done"], message["success"])


@contextmanager
def baseline_aside(run: Run, report: Reporter) -> Iterator[Aside]:
    """The process saves and ends when this block does, or when this process dies."""
    ours, theirs = multiprocessing.Pipe()
    with child("phys2real.learning.aside_process", theirs), ours:
        ours.send_bytes(os.fsencode(run.folder.resolve()))
        yield Aside(ours, run, report)
