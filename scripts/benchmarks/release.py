"""Time `phys2real train` with this code and with another checkout's, side by side. Run it on an idle machine."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

import tyro

from benchmarks.machine import describe_cpu
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.terminal import note

THIS_CHECKOUT = Path(__file__).resolve().parents[2]
TRAIN = ("train", "tblock", "--no-verify")
WARM_UP_BUDGET = (
    *("--teacher-iterations", "1", "--noise-iterations", "1", "--student-iterations", "1"),
    *("--num-envs", "16", "--episodes", "2"),
)
"""Enough training for a checkout to compile its kernels and bytecode, which only its first run ever pays for."""
MAX_ROUNDS = 100


def training_seconds(checkout: Path, options: tuple[str, ...]) -> float:
    """The wall time of the whole command with this checkout's code, in this environment and into a scratch folder."""
    search_path = os.pathsep.join(str(checkout / folder) for folder in ("source", "tasks"))
    with tempfile.TemporaryDirectory() as scratch:
        # -P keeps a package in the current folder from hiding the checkout's.
        command = [sys.executable, "-P", "-m", "phys2real", *TRAIN, *options, "--out", str(Path(scratch, "run"))]
        began = time.perf_counter()
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path}, capture_output=True, text=True)
        seconds = time.perf_counter() - began
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2].removeprefix("phys2real: ")
        cause = last_line or f"it ended with the status {done.returncode}."
        raise Phys2RealError(f"`train` failed with the code in {checkout}: {cause}")
    return seconds


@dataclass(frozen=True)
class BenchmarkRelease:
    """Time `phys2real train tblock --no-verify` with this code and with another checkout's, taking turns."""

    checkout: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="CHECKOUT")]
    """Another checkout of the project, such as one from `git worktree add`. It runs in this environment."""
    train: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="-- OPTIONS")] = ()
    """More options of `train` for both sides, such as a smaller budget."""
    rounds: int = 3
    """How often each side is timed. One small run of each comes first, and is not timed."""
    json: bool = False
    """Print one JSON object in place of the lines."""

    def run(self, stdout: TextIO) -> None:
        self._check()
        checkouts = {"this": THIS_CHECKOUT, "other": self.checkout.resolve()}
        seconds = self._take_turns(checkouts)
        medians = {side: statistics.median(times) for side, times in seconds.items()}
        ratio = medians["this"] / medians["other"]
        command = " ".join(["phys2real", *TRAIN, *self.train])

        if self.json:
            sides = {
                side: {"checkout": str(checkout), "seconds": seconds[side], "median_seconds": medians[side]}
                for side, checkout in checkouts.items()
            }
            print_json(stdout, {"hardware": describe_cpu(), "command": command, **sides, "ratio": ratio})
            return
        print(f"{describe_cpu()}\n{command}", file=stdout)
        for side, checkout in checkouts.items():
            every_round = ", ".join(f"{each:.1f} s" for each in seconds[side])
            print(f"  {side} ({checkout}): median {medians[side]:.1f} s; {every_round}", file=stdout)
        print(f"This code takes {ratio:.2f} times as long as the other.", file=stdout)

    def _check(self) -> None:
        if not 1 <= self.rounds <= MAX_ROUNDS:
            raise InputError(f"--rounds must be from 1 to {MAX_ROUNDS}.")
        # Python would otherwise fall back on the installed package, and compare this code with itself.
        if not (self.checkout / "source/phys2real/__main__.py").is_file():
            raise InputError(f"{self.checkout} is no checkout of this project. Give a folder with source/phys2real.")
        if any(option.partition("=")[0] == "--out" for option in self.train):
            raise InputError("Each run trains into a scratch folder of its own. Leave out --out.")

    def _take_turns(self, checkouts: dict[str, Path]) -> dict[str, list[float]]:
        """Each side's times. The sides go first in turn, so that a drift in the machine's speed favours neither."""
        for side, checkout in checkouts.items():
            note(f"Warming up: {side}")
            training_seconds(checkout, WARM_UP_BUDGET)
        seconds: dict[str, list[float]] = {side: [] for side in checkouts}
        order = list(checkouts)
        for number in range(1, self.rounds + 1):
            for side in order:
                note(f"Round {number} of {self.rounds}: {side}")
                seconds[side].append(training_seconds(checkouts[side], self.train))
            order.reverse()
        return seconds


def cli(arguments: list[str], program: str) -> int:
    config = (tyro.conf.FlagCreatePairsOff,)
    return execute(lambda: tyro.cli(BenchmarkRelease, args=arguments, prog=program, config=config))
