"""Kill `phys2real train` again and again, at random moments in every stage, and check the run that it ends with."""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TextIO

import tyro

from phys2real.cli.main import execute
from phys2real.cli.output import note, print_json
from phys2real.errors import Phys2RealError

START = "start-up"
_PROGRESS = re.compile(r"(\S+) \(\w+\) (\d+)/(\d+)")


class Training:
    """One process of the command. Its plain progress lines tell which stage it is in."""

    def __init__(self, arguments: tuple[str, ...], out: Path) -> None:
        command = [sys.executable, "-m", "phys2real", "train", *arguments, "--out", str(out), "--json"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self._last_line = ""

    def __enter__(self) -> "Training":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.communicate()

    def stages(self) -> Iterator[tuple[str, float]]:
        """The stage, and the share of it that is done, as the command reports them."""
        yield START, 0.0
        for line in self.process.stderr or ():
            self._last_line = line
            if found := _PROGRESS.match(line):
                yield found[1], int(found[2]) / int(found[3])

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
        with tempfile.TemporaryDirectory() as folder:
            note("Training undisturbed.")
            with Training(self.train, Path(folder, "undisturbed")) as training:
                began: dict[str, float] = {}
                for stage, _ in training.stages():
                    began.setdefault(stage, time.monotonic())
                ends = [*began.values(), time.monotonic()][1:]
                seconds = {stage: end - began[stage] for stage, end in zip(began, ends, strict=True)}
                undisturbed = training.results()

            kills = [self._kill(Path(folder, "killed"), seconds, *moment) for moment in self._moments(list(seconds))]
            with Training((*self.train, "--resume"), Path(folder, "killed")) as training:
                killed = training.results()

        print_json(stdout, {"kills": kills, "results": killed, "undisturbed": undisturbed})
        if (worst := min(result["success_rate"] for result in killed)) < self.least_success:
            raise Phys2RealError(f"The run that was killed is not good: one method succeeds in {worst:.1%} of trials.")

    def _moments(self, stages: list[str]) -> list[tuple[str, float]]:
        draw = random.Random(self.seed)
        order = draw.sample(range(len(stages)), len(stages))
        moments = sorted((order[number % len(stages)], draw.uniform(0.0, 0.9)) for number in range(self.kills))
        return [(stages[index], share) for index, share in moments]

    def _kill(self, out: Path, seconds: dict[str, float], stage: str, share: float) -> dict[str, Any]:
        with Training((*self.train, "--resume"), out) as training:
            done = next((done for reached, done in training.stages() if reached == stage), None)
            time.sleep(max(0.0, share - (done or 0.0)) * seconds[stage])
            if done is None or training.process.poll():
                training.results()  # names the failure
            was_running = training.process.poll() is None
        note(f"Killed {share:.0%} into {stage}." if was_running else f"It finished before the kill in {stage}.")
        return {"stage": stage, "share": share, "was_running": was_running}


if __name__ == "__main__":
    raise SystemExit(execute(lambda: tyro.cli(KillTrial)))
