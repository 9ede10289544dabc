"""Kill `phys2real train` again and again, at random moments in every stage, and check the run that it ends with."""

import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TextIO

import tyro

from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.terminal import note

START_UP = "start-up"
"""The stage before the first line of progress."""
_PROGRESS = re.compile(r"(?P<stage>\S+) \(\w+\)\D* (?P<done>\d+)/(?P<total>\d+)")


class TrainingProcess:
    """One process of the command. Its plain progress lines tell which stage it is in."""

    def __init__(self, arguments: tuple[str, ...], out: Path) -> None:
        command = [sys.executable, "-m", "phys2real", "train", *arguments, "--out", str(out), "--json"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.done = {START_UP: 0.0}
        """The share of each stage that it has reported. The teacher's and the baseline's may run side by side."""
        self._last_line = ""

    def __enter__(self) -> "TrainingProcess":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self._read_to_end()
        self.process.communicate()

    def stages(self) -> Iterator[tuple[str, float]]:
        """Yield each stage and the share of it that is done, as the command reports them."""
        yield START_UP, self.done[START_UP]
        for line in self.process.stderr or ():
            self._last_line = line
            if found := _PROGRESS.match(line):
                stage = found["stage"]
                self.done[START_UP] = 1.0
                self.done[stage] = int(found["done"]) / int(found["total"])
                yield stage, self.done[stage]

    def results(self) -> list[dict[str, Any]]:
        """Wait for the command to end, and return the results of its final evaluation."""
        self._read_to_end()
        printed = self.process.stdout.read() if self.process.stdout else ""
        if self.process.wait():
            raise Phys2RealError(f"train failed: {self._last_line}")
        return json.loads(printed)["results"]

    def _read_to_end(self) -> None:
        for _ in self.stages():
            pass


def time_stages(training: TrainingProcess) -> dict[str, float]:
    """Follow a training to its end, and return how long each stage took [s]."""
    first_report: dict[str, float] = {}
    last_report: dict[str, float] = {}
    for stage, _ in training.stages():
        now = time.monotonic()
        first_report.setdefault(stage, now)
        last_report[stage] = now
    # Start-up lasts until any other stage reports.
    later_starts = [moment for stage, moment in first_report.items() if stage != START_UP]
    last_report[START_UP] = min(later_starts, default=first_report[START_UP])
    return {stage: last_report[stage] - first_report[stage] for stage in first_report}


@dataclass(frozen=True)
class KillTrial:
    """Train once undisturbed, to time the stages; then into another folder, with SIGKILL after SIGKILL."""

    train: Annotated[tuple[str, ...], tyro.conf.Positional] = ("tblock", "--no-verify")
    """The arguments of `train`, after a --."""
    kills: int = 20
    """The number of kills, which is shared out among the stages: start-up, each phase and the final evaluation."""
    least_success: float = 0.95
    """The rate of success that every method must reach in the final evaluation."""
    seed: int = 0
    """The seed that decides the moments of the kills."""

    def run(self, stdout: TextIO) -> None:
        if not (1 <= self.kills <= 1000 and 0 <= self.least_success <= 1):
            raise InputError("--kills must be from 1 to 1,000, and --least-success from 0 to 1.")
        with tempfile.TemporaryDirectory() as folder:
            note("Training undisturbed.")
            began = time.monotonic()
            with TrainingProcess(self.train, Path(folder, "undisturbed")) as training:
                durations = time_stages(training)
                undisturbed = training.results()
            note(f"That took {time.monotonic() - began:.0f} s.")

            moments = self._moments(list(durations))
            kills = [self._kill(Path(folder, "killed"), moments, durations) for _ in range(self.kills)]
            with TrainingProcess((*self.train, "--resume"), Path(folder, "killed")) as training:
                killed = training.results()

        print_json(stdout, {"kills": kills, "results": killed, "undisturbed": undisturbed})
        worst = min(result["success_rate"] for result in killed)
        if worst < self.least_success:
            raise Phys2RealError(f"The run that was killed is not good: one method succeeds in {worst:.1%} of trials.")

    def _moments(self, stages: list[str]) -> dict[str, list[float]]:
        """For each stage, the shares of it at which to kill, in order."""
        generator = random.Random(self.seed)
        shuffled = generator.sample(stages, len(stages))
        counts = Counter(itertools.islice(itertools.cycle(shuffled), self.kills))
        return {stage: sorted(generator.uniform(0.0, 0.9) for _ in range(count)) for stage, count in counts.items()}

    def _kill(self, out: Path, moments: dict[str, list[float]], durations: dict[str, float]) -> dict[str, Any]:
        """Resume, and kill at whichever of `moments` comes first, which is then removed from them.

        Every stage gets a timer, as a resumed run may order its stages anew.
        """
        timers: dict[str, threading.Timer] = {}
        fired: list[str] = []

        def fire(stage: str) -> None:
            fired.append(stage)
            training.process.kill()

        with TrainingProcess((*self.train, "--resume"), out) as training:
            try:
                for stage, done in training.stages():
                    if moments.get(stage) and stage not in timers:
                        delay = max(0.0, moments[stage][0] - done) * durations[stage]
                        timers[stage] = threading.Timer(delay, fire, [stage])
                        timers[stage].start()
            finally:
                for timer in timers.values():
                    timer.cancel()
            if not fired:
                training.results()  # names the failure, if there was one
        stage = fired[0] if fired else next(stage for stage, shares in moments.items() if shares)
        during = [name for name, done in training.done.items() if done < 1]
        if fired:
            note(f"Killed during {' and '.join(during) or 'a change of stage'}.")
        else:
            note("It finished before the kill.")
        return {
            "aimed_at": stage,
            "share": moments[stage].pop(0),
            "during": during,
            "status": training.process.returncode,
        }


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(KillTrial, args=arguments, prog=program))
