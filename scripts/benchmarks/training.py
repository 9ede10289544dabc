"""Measure training against its baselines, side by side, on CUDA if there is one. Run it on an idle machine."""

import multiprocessing
import os
import pkgutil
import platform
import signal
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO

import tyro

from benchmarks.side_environment import install
from phys2real.api.options import require_seed
from phys2real.cli.main import execute
from phys2real.cli.output import print_json
from phys2real.errors import InputError, Phys2RealError
from phys2real.quiet import start_warp_quietly
from phys2real.terminal import note

Part = Literal["learner", "planar", "isaaclab"]
TARGETS = {"time_to_95_vs_stock": 3, "planar_vs_gym_pusht": 3000, "isaaclab_vs_stock": 2}
GYM_PUSHT = ("gym-pusht==0.1.8", "pymunk==6.11.1")
SIZES = (256, 1024, 2048, 4096, 16384, 32768, 65536)
COMPARED_SIZE = 32768
CUDA_SIZES = (2**18, 2**20)


def _call(function: str, arguments: tuple[Any, ...]) -> Any:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # at Ctrl-C, only the first process speaks
    start_warp_quietly()
    with warnings.catch_warnings(action="ignore"):
        return pkgutil.resolve_name(function)(*arguments)


def apart(function: str, *arguments: Any) -> Any:
    """Call `module:function` in a new process, so that no measurement inherits another's memory, threads or caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_call, function, arguments).result()


@dataclass(frozen=True)
class Benchmark:
    """Measure training against its baselines, side by side. It takes about 10 minutes on two idle cores."""

    parts: tuple[Part, ...] = ("learner", "planar", "isaaclab")
    """What to measure."""
    seeds: int = 3
    """Teachers to train on each side."""
    trials: int = 128
    """Environments in Isaac Lab, each with one standard trial; an even number."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to run. gym-pusht and the planar engine are always compared on one CPU core."""
    seed: int = 100
    """The first teacher's, and the trials'."""
    json: bool = False
    """Print one JSON object in place of the lines."""

    def run(self, stdout: TextIO) -> None:
        require_seed(self.seed)
        if not (1 <= self.seeds <= 100 and 2 <= self.trials <= 8192 and self.trials % 2 == 0):
            raise InputError("--seeds must be from 1 to 100, and --trials an even number from 2 to 8,192.")
        from phys2real.engines.opening import choose_device

        device = choose_device(self.device)
        report: dict[str, Any] = {"hardware": hardware(device), "device": device, "simulated": True, "ratios": {}}
        lines = [report["hardware"]]
        for part, key in zip(Benchmark.parts, TARGETS, strict=True):
            if part in self.parts:
                report["ratios"][key], report[part], details = getattr(self, f"_{part}")(device)
                lines += ["", f"{key}: {report['ratios'][key]:,.2f} (target {TARGETS[key]:,})", *details]
        if self.json:
            print_json(stdout, report)
        else:
            print("\n".join(lines), file=stdout)

    def _learner(self, device: str) -> tuple[float, dict[str, Any], list[str]]:
        runs: dict[str, list[dict[str, Any]]] = {"ours": [], "stock": []}
        for seed in range(self.seed, self.seed + self.seeds):
            for side, results in runs.items():
                note(f"Training a teacher to 95%: {side}, seed {seed}")
                results.append(apart("benchmarks.speed.learner:time_to_95", side == "ours", seed, device))
                if results[-1]["seconds"] is None:
                    raise Phys2RealError(f"The teacher ({side}) never reached 95%, so there is no ratio: {results[-1]}")
        seconds = {side: statistics.median(run["seconds"] for run in results) for side, results in runs.items()}
        use = apart("benchmarks.speed.learner:share_of_peak", device)
        lines = [
            f"  {side}: median {seconds[side]:.1f} s; "
            + ", ".join(f"{run['seconds']:.1f} s and {run['steps'] / 1e6:.1f} M steps" for run in results)
            for side, results in runs.items()
        ]
        lines.append(
            f"  our update's products: {use['share']:.0%} of the {use['peak_flops'] / 1e9:.0f} GFLOP/s measured"
        )
        return seconds["stock"] / seconds["ours"], {**runs, **use}, lines

    def _planar(self, device: str) -> tuple[float, dict[str, Any], list[str]]:
        note("Stepping the planar engine and gym-pusht")
        compared = apart("benchmarks.speed.planar:step_cost", COMPARED_SIZE, "cpu", install("gym-pusht", *GYM_PUSHT))
        ours, theirs = compared["simulated_seconds_per_second"], compared["gym_pusht_simulated_seconds_per_second"]
        lines = [f"  simulated seconds per CPU-second: {ours:,.0f} with {COMPARED_SIZE:,} environments; {theirs:.0f}"]
        scaling = []
        for size in SIZES if device == "cpu" else SIZES + CUDA_SIZES:
            note(f"Stepping {size:,} planar environments")
            scaling.append(cost := apart("benchmarks.speed.planar:step_cost", size, device))
            lines.append(
                f"  {size:>9,} environments: {cost['steps_per_second'] / 1e6:6.2f} M steps a second, "
                f"{cost['simulated_seconds_per_second'] / theirs:6,.0f} times gym-pusht, "
                f"{cost['peak_memory'] / 1e6:,.0f} MB at most"
            )
        return ours / theirs, {"compared": compared, "scaling": scaling}, lines

    def _isaaclab(self, device: str) -> tuple[float, dict[str, Any], list[str]]:
        sides = {}
        for side in ("ours", "stock"):
            note(f"Running {self.trials} trials in Isaac Lab: {side}")
            sides[side] = apart("benchmarks.speed.franka:measure", side == "ours", self.trials, self.seed, device)
        lines = [
            f"  {side}: {result['simulated_seconds_per_second']:.1f} simulated seconds a second; "
            f"{result['successes']}/{self.trials} succeed ({result['success_interval'][0]:.1%} to "
            f"{result['success_interval'][1]:.1%}); reference push {result['reference_error_degrees']:.1f}° from MuJoCo"
            for side, result in sides.items()
        ]
        ours, stock = (result["simulated_seconds_per_second"] for result in sides.values())
        return ours / stock, sides, lines


def hardware(device: str) -> str:
    import torch

    names = [line.partition(":")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    cpu = f"{len(os.sched_getaffinity(0))} cores of {names[0].strip() if names else platform.machine()}"
    return cpu if device == "cpu" else f"{torch.cuda.get_device_name(device)}, {cpu}"


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(Benchmark, args=arguments, prog=program, config=(tyro.conf.FlagCreatePairsOff,)))
