"""Time `train` and `eval` with this code and with another checkout's, side by side. Run it on an idle machine."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TextIO

import tyro

from benchmarks.machine import describe_cpu
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.terminal import note

THIS_CHECKOUT = Path(__file__).resolve().parents[2]

type CommandName = Literal["train-tblock", "train-any", "eval"]

COMMANDS: dict[CommandName, tuple[str, ...]] = {
    "train-tblock": ("train", "tblock", "--no-verify"),
    "train-any": ("train", "any", "--no-verify"),
    "eval": ("eval", "any", "--object", "tblock", "--episodes", "100"),
}
WARM_UP_OPTIONS = {
    "train": (
        *("--teacher-iterations", "1", "--noise-iterations", "1", "--student-iterations", "1"),
        *("--num-envs", "16", "--episodes", "2"),
    ),
    "eval": ("--episodes", "2"),
}
"""Enough work for a checkout to compile its kernels and bytecode, which only its first run ever pays for."""
MAX_ROUNDS = 100


def command_seconds(checkout: Path, arguments: tuple[str, ...]) -> float:
    """The wall time of `phys2real ARGUMENTS` with a checkout's code, in this environment and into a scratch folder."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "phys2real_assets").symlink_to(checkout / "usd_assets")  # the name that it is installed under
        search_path = os.pathsep.join([str(checkout / "source"), str(checkout / "tasks"), scratch])
        # -P keeps a package in the current folder from hiding the checkout's.
        command = [sys.executable, "-P", "-m", "phys2real", *arguments, "--out", str(Path(scratch, "out"))]
        began = time.perf_counter()
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path}, capture_output=True, text=True)
        seconds = time.perf_counter() - began
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2].removeprefix("phys2real: ")
        cause = last_line or f"it ended with the status {done.returncode}."
        raise Phys2RealError(f"`{arguments[0]}` failed with the code in {checkout}: {cause}")
    return seconds


@dataclass(frozen=True)
class BenchmarkRelease:
    """Time `train tblock`, `train any` and `eval` with this code and with another checkout's, taking turns."""

    checkout: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="CHECKOUT")]
    """Another checkout of the project, such as one from `git worktree add`. It runs in this environment."""
    train: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="-- OPTIONS")] = ()
    """More options of `train` for both sides, such as a smaller budget."""
    commands: tuple[CommandName, ...] = tuple(COMMANDS)
    """The commands to time."""
    rounds: int = 3
    """How often each side is timed. One small run of each comes first, and is not timed."""
    json: bool = False
    """Print one JSON object in place of the lines."""

    def run(self, stdout: TextIO) -> None:
        self._check()
        timings = []
        for name in self.commands:
            arguments = COMMANDS[name] + (self.train if COMMANDS[name][0] == "train" else ())
            seconds = self._take_turns(arguments)
            this, other = (statistics.median(seconds[side]) for side in ("this", "other"))
            command = " ".join(["phys2real", *arguments])
            timings.append({"command": command, "seconds": seconds, "ratio": this / other})
            if not self.json:
                print(f"{command}: {this:.1f} s here, {other:.1f} s there; ratio {this / other:.2f}", file=stdout)
        if self.json:
            print_json(stdout, {"hardware": describe_cpu(), "timings": timings})
        else:
            print(f"Medians of {self.rounds} on {describe_cpu()}", file=stdout)

    def _check(self) -> None:
        if not 1 <= self.rounds <= MAX_ROUNDS:
            raise InputError(f"--rounds must be from 1 to {MAX_ROUNDS}.")
        # Python would otherwise fall back on the installed package, and compare this code with itself.
        if not (self.checkout / "source/phys2real/__main__.py").is_file():
            raise InputError(f"{self.checkout} is no checkout of this project. Give a folder with source/phys2real.")
        if any(option.partition("=")[0] == "--out" for option in self.train):
            raise InputError("Each run writes into a scratch folder of its own. Leave out --out.")

    def _take_turns(self, arguments: tuple[str, ...]) -> dict[str, list[float]]:
        """Each side's times [s]. The sides go first in turn, so that a drift in the machine's speed favours neither."""
        checkouts = {"this": THIS_CHECKOUT, "other": self.checkout.resolve()}
        command = " ".join(arguments[:2])
        for side, checkout in checkouts.items():
            note(f"{command}, warming up: {side}")
            command_seconds(checkout, arguments + WARM_UP_OPTIONS[arguments[0]])
        seconds: dict[str, list[float]] = {side: [] for side in checkouts}
        order = list(checkouts)
        for number in range(1, self.rounds + 1):
            for side in order:
                note(f"{command}, round {number} of {self.rounds}: {side}")
                seconds[side].append(command_seconds(checkouts[side], arguments))
            order.reverse()
        return seconds


def cli(arguments: list[str], program: str) -> int:
    config = (tyro.conf.FlagCreatePairsOff,)
    return execute(lambda: tyro.cli(BenchmarkRelease, args=arguments, prog=program, config=config))
