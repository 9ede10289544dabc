"""Measure the speed of training against three baselines, on CUDA if there is one. Run it on an idle machine.

`benchmarks.speed` defines each measurement. A ratio moves by up to a tenth from run to run, and depends on the
processor: without bfloat16, our learner is slower.
"""

import multiprocessing
import pkgutil
import signal
import statistics
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import tyro

from benchmarks.machine import describe_cpu, on_one_core
from benchmarks.side_environment import GYM_PUSHT, install
from benchmarks.tables_of_results import Rows, markdown, rate
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.options import require_seed
from phys2real.core.processes import start_warp_quietly
from phys2real.core.reports import wilson
from phys2real.core.terminal import note

Part = Literal["learner", "planar", "isaaclab"]


class SpeedRatio(NamedTuple):
    """One comparison with a baseline."""

    key: str
    """Its name among the `ratios` of --json."""
    what: str
    ours: str
    baseline: str
    ratio: float
    """How many times as fast as the baseline our side is."""
    figures: dict[str, Any]
    """The details for --json."""


def _call(function: str, arguments: tuple[Any, ...]) -> Any:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # at Ctrl-C, only the parent prints a message
    start_warp_quietly()
    with warnings.catch_warnings(action="ignore"):
        return pkgutil.resolve_name(f"benchmarks.speed:{function}")(*arguments)


def in_new_process(function: str, *arguments: Any) -> Any:
    """Call a function of `benchmarks.speed` so that it inherits no other measurement's memory, threads or caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_call, function, arguments).result()


@dataclass(frozen=True)
class TrainingBenchmark:
    """Measure training against its baselines, side by side. It takes about 6 minutes on two idle cores."""

    parts: tuple[Part, ...] = ("learner", "planar", "isaaclab")
    """What to measure."""
    seeds: int = 3
    """Teachers to train on each side."""
    trials: int = 128
    """Environments in Isaac Lab, each with one standard trial; an even number."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to run. gym-pusht and the planar engine are always compared on one CPU core."""
    seed: int = 100
    """The seed of the first teacher, and of the trials."""
    json: bool = False
    """Print one JSON object in place of the table."""

    def run(self, stdout: TextIO) -> None:
        require_seed(self.seed)
        if not (1 <= self.seeds <= 100 and 2 <= self.trials <= 8192 and self.trials % 2 == 0):
            raise InputError("--seeds must be from 1 to 100, and --trials an even number from 2 to 8,192.")
        from phys2real.sim.devices import choose_device

        device = choose_device(self.device)
        ratios = self.measure(device)
        if self.json:
            report: dict[str, Any] = {"hardware": hardware(device), "device": device, "simulated": True}
            report["ratios"] = {each.key: each.ratio for each in ratios.values()}
            print_json(stdout, report | {part: each.figures for part, each in ratios.items()})
        else:
            print(hardware(device), markdown(_rows(ratios.values())), sep="\n\n", file=stdout)

    def measure(self, device: str) -> dict[Part, SpeedRatio]:
        """Measure the chosen parts on this device."""
        comparisons: dict[Part, Callable[[], SpeedRatio]] = {
            "learner": lambda: compare_learners(range(self.seed, self.seed + self.seeds), device),
            "planar": compare_planar_engine,
            "isaaclab": lambda: compare_isaac_lab(self.trials, self.seed, device),
        }
        return {part: compare() for part, compare in comparisons.items() if part in self.parts}


def compare_learners(seeds: range, device: str) -> SpeedRatio:
    """The median time to train a teacher to 95% success, against rsl-rl's own PPO."""
    runs: dict[str, list[dict[str, Any]]] = {"ours": [], "stock": []}
    for seed in seeds:
        for side, results in runs.items():
            note(f"Training a teacher to 95%: {side}, seed {seed}")
            result = in_new_process("time_to_95", side == "ours", seed, device)
            if result["seconds"] is None:
                raise Phys2RealError(f"The teacher ({side}) never reached 95%, so there is no ratio: {result}")
            results.append(result)

    seconds = {side: [run["seconds"] for run in results] for side, results in runs.items()}
    ours, stock = (f"{statistics.median(each):.1f} s ({min(each):.1f} to {max(each):.1f})" for each in seconds.values())
    ratio = statistics.median(seconds["stock"]) / statistics.median(seconds["ours"])
    what = "Training a T-block teacher to 95% success"
    return SpeedRatio("time_to_95_vs_stock", what, ours, f"rsl-rl's own PPO: {stock}", ratio, runs)


def compare_planar_engine(num_envs: int = 32768) -> SpeedRatio:
    """The planar engine's simulated seconds per CPU-second, against gym-pusht's."""
    note("Stepping the planar engine and gym-pusht")
    measured = in_new_process("planar_speed", install("gym-pusht", *GYM_PUSHT), num_envs)
    ours = measured["simulated_seconds_per_second"]
    theirs = measured["gym_pusht_simulated_seconds_per_second"]
    what = f"Planar engine with {num_envs:,} environments, in simulated seconds per CPU-second"
    figures = {"compared": measured}
    return SpeedRatio("planar_vs_gym_pusht", what, f"{ours:,.0f}", f"gym-pusht: {theirs:.0f}", ours / theirs, figures)


def compare_isaac_lab(trials: int, seed: int, device: str) -> SpeedRatio:
    """The speed of our physics settings in Isaac Lab, against its default ones.

    Args:
        trials: The number of environments, each with one standard trial.
        seed: Decides the trials.
        device: Where to simulate.
    """
    sides = {}
    for side in ("ours", "stock"):
        note(f"Running {trials} trials in Isaac Lab: {side}")
        result = in_new_process("isaac_lab_speed", side == "ours", trials, seed, device)
        sides[side] = result | {"success_interval": wilson(result["successes"], trials)}
    ours, stock = (
        f"{each['simulated_seconds_per_second']:.0f}; {rate(each['successes'], trials)} succeed; "
        f"{each['reference_error_degrees']:.1f}° from MuJoCo on a reference push"
        for each in sides.values()
    )
    ratio = sides["ours"]["simulated_seconds_per_second"] / sides["stock"]["simulated_seconds_per_second"]
    what = f"Isaac Lab with {trials:,} environments, in simulated seconds per second"
    return SpeedRatio("isaaclab_vs_stock", what, ours, f"default physics: {stock}", ratio, sides)


def _rows(ratios: Iterable[SpeedRatio]) -> Rows:
    body = ([each.what, each.ours, each.baseline, f"{each.ratio:,.1f}"] for each in ratios)
    return [["Measurement", "Ours", "Baseline", "Times as fast"], *body]


def speed_table(data: Path, work: Path) -> Rows:
    """The three ratios on one CPU core, for docs/results.md. It needs neither folder."""
    with on_one_core():  # the measuring processes inherit this
        return _rows(TrainingBenchmark().measure("cpu").values())


def hardware(device: str) -> str:
    """The names of the GPU, if it is used, and of the CPU."""
    import torch

    return describe_cpu() if device == "cpu" else f"{torch.cuda.get_device_name(device)}, {describe_cpu()}"


def cli(arguments: list[str], program: str) -> int:
    config = (tyro.conf.FlagCreatePairsOff,)
    return execute(lambda: tyro.cli(TrainingBenchmark, args=arguments, prog=program, config=config))
