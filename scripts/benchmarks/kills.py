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

from phys2real.cli.main import execute
from phys2real.cli.output import print_json
from phys2real.errors import InputError, Phys2RealError
from phys2real.terminal import note

START = "start-up"
_PROGRESS = re.compile(r"(\S+) \(\w+\) (\d+)/(\d+)")


class Training:
    """One process of the command. Its plain progress lines tell which stage it is in."""

    def __init__(self, arguments: tuple[str, ...], out: Path) -> None:
        command = [sys.executable, "-m", "phys2real", "train", *arguments, "--out", str(out), "--json"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.done = {START: 0.0}
        """The share of each stage that it has reported. The teacher's and the baseline's may run side by side."""
        self._last_line = ""

    def __enter__(self) -> "Training":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        for _ in self.stages():
            pass
        self.process.communicate()

    def stages(self) -> Iterator[tuple[str, float]]:
        """Each stage and its share, as the command reports them."""
        yield START, self.done[START]
        for line in self.process.stderr or ():
            self._last_line = line
            if found := _PROGRESS.match(line):
                self.done |= {START: 1.0, found[1]: int(found[2]) / int(found[3])}
                yield found[1], self.done[found[1]]

    def results(self) -> list[dict[str, Any]]:
        for _ in self.stages():
            pass
        printed = self.process.stdout.read() if self.process.stdout else ""
        if self.process.wait():
            raise Phys2RealError(f"train failed: {self._last_line}")
        return json.loads(printed)["results"]


@dataclass(frozen=True)
class KillTrial:
    """Train once undisturbed, to time the stages; then into another folder, with SIGKILL after SIGKILL."""

    train: Annotated[tuple[str, ...], tyro.conf.Positional] = ("tblock", "--no-verify")
    """The arguments of `train`, after a --."""
    kills: int = 20
    """Shared out among the stages: start-up, each phase and the closing trials."""
    least_success: float = 0.95
    """What every method must reach in the closing trials."""
    seed: int = 0
    """Decides the moments."""

    def run(self, stdout: TextIO) -> None:
        if not (1 <= self.kills <= 1000 and 0 <= self.least_success <= 1):
            raise InputError("--kills must be from 1 to 1,000, and --least-success from 0 to 1.")
        with tempfile.TemporaryDirectory() as folder:
            note("Training undisturbed.")
            with Training(self.train, Path(folder, "undisturbed")) as training:
                heard: dict[str, list[float]] = {}
                for stage, _ in training.stages():
                    heard.setdefault(stage, []).append(time.monotonic())
                heard[START].append([*heard.values()][1][0] if len(heard) > 1 else 0.0)
                spans = {stage: times[-1] - times[0] for stage, times in heard.items()}
                undisturbed, seconds = training.results(), time.monotonic() - heard[START][0]
            note(f"That took {seconds:.0f} s.")

            moments = self._moments(list(spans))
            kills = [self._kill(Path(folder, "killed"), moments, spans) for _ in range(self.kills)]
            with Training((*self.train, "--resume"), Path(folder, "killed")) as training:
                killed = training.results()

        print_json(stdout, {"kills": kills, "results": killed, "undisturbed": undisturbed})
        if (worst := min(result["success_rate"] for result in killed)) < self.least_success:
            raise Phys2RealError(f"The run that was killed is not good: one method succeeds in {worst:.1%} of trials.")

    def _moments(self, stages: list[str]) -> dict[str, list[float]]:
        """For each stage, the shares of it at which to kill, in order."""
        draw = random.Random(self.seed)
        turns = Counter(itertools.islice(itertools.cycle(draw.sample(stages, len(stages))), self.kills))
        return {stage: sorted(draw.uniform(0.0, 0.9) for _ in range(count)) for stage, count in turns.items()}

    def _kill(self, out: Path, moments: dict[str, list[float]], seconds: dict[str, float]) -> dict[str, Any]:
        """At whichever of `moments` comes first, which is then struck off. A resumed run may order its stages anew."""
        timers: dict[str, threading.Timer] = {}
        fired: list[str] = []

        def fire(stage: str) -> None:
            fired.append(stage)
            training.process.kill()

        with Training((*self.train, "--resume"), out) as training:
            try:
                for stage, done in training.stages():
                    if moments.get(stage) and stage not in timers:
                        delay = max(0.0, moments[stage][0] - done) * seconds[stage]
                        timers[stage] = threading.Timer(delay, fire, [stage])
                        timers[stage].start()
            finally:
                for timer in timers.values():
                    timer.cancel()
            if not fired:
                training.results()  # names the failure, if there was one
        stage = fired[0] if fired else next(stage for stage, shares in moments.items() if shares)
        during = [name for name, done in training.done.items() if done < 1]
        note(
            f"Killed during {' and '.join(during) or 'a change of stage'}." if fired else "It finished before the kill."
        )
        return {
            "aimed_at": stage,
            "share": moments[stage].pop(0),
            "during": during,
            "status": training.process.returncode,
        }


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(KillTrial, args=arguments, prog=program))
