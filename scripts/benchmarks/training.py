"""Measure training against its baselines, side by side, on CUDA if there is one. Run it on an idle machine."""

import multiprocessing
import pkgutil
import signal
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TextIO

import tyro

from benchmarks.machine import describe_cpu
from benchmarks.side_environment import GYM_PUSHT, install
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.options import require_seed
from phys2real.core.processes import start_warp_quietly
from phys2real.core.terminal import note

Part = Literal["learner", "planar", "isaaclab"]
SIZES = (256, 1024, 2048, 4096, 16384, 32768, 65536)
CUDA_SIZES = (2**18, 2**20)
"""The planar engine is timed with `SIZES` environments, and on a GPU with these too."""
COMPARED_SIZE = 32768
"""The number of planar environments that is compared with gym-pusht."""


class Comparison(NamedTuple):
    """What one part of the benchmark has found."""

    ratios: dict[str, float]
    """How many times as fast as each baseline our side is."""
    figures: dict[str, Any]
    """The details for --json."""
    lines: list[str]
    """The details in words."""


def _call(function: str, arguments: tuple[Any, ...]) -> Any:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # at Ctrl-C, only the first process speaks
    start_warp_quietly()
    with warnings.catch_warnings(action="ignore"):
        return pkgutil.resolve_name(function)(*arguments)


def in_new_process(function: str, *arguments: Any) -> Any:
    """Call `module:function` so that it inherits no other measurement's memory, threads or caches."""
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
    """The seed of the first teacher, and of the trials."""
    json: bool = False
    """Print one JSON object in place of the lines."""

    def run(self, stdout: TextIO) -> None:
        require_seed(self.seed)
        if not (1 <= self.seeds <= 100 and 2 <= self.trials <= 8192 and self.trials % 2 == 0):
            raise InputError("--seeds must be from 1 to 100, and --trials an even number from 2 to 8,192.")
        from phys2real.sim.devices import choose_device

        device = choose_device(self.device)
        report: dict[str, Any] = {"hardware": hardware(device), "device": device, "simulated": True, "ratios": {}}
        lines = [report["hardware"]]
        measures = {"learner": self._learner, "planar": self._planar, "isaaclab": self._isaaclab}
        for part, measure in measures.items():
            if part in self.parts:
                comparison = measure(device)
                report["ratios"] |= comparison.ratios
                report[part] = comparison.figures
                lines += [
                    "",
                    *(f"{name}: {ratio:,.2f}" for name, ratio in comparison.ratios.items()),
                    *comparison.lines,
                ]
        if self.json:
            print_json(stdout, report)
        else:
            print("\n".join(lines), file=stdout)

    def _learner(self, device: str) -> Comparison:
        runs: dict[str, list[dict[str, Any]]] = {"ours": [], "stock": [], "stock_in_our_frame": []}
        for seed in range(self.seed, self.seed + self.seeds):
            for side, results in runs.items():
                note(f"Training a teacher to 95%: {side}, seed {seed}")
                result = in_new_process("benchmarks.speed.learner:time_to_95", side, seed, device)
                if result["seconds"] is None:
                    raise Phys2RealError(f"The teacher ({side}) never reached 95%, so there is no ratio: {result}")
                results.append(result)
        usage = in_new_process("benchmarks.speed.learner:share_of_peak", device)

        medians = {side: statistics.median(run["seconds"] for run in results) for side, results in runs.items()}
        lines = []
        for side, results in runs.items():
            every_run = ", ".join(f"{run['seconds']:.1f} s and {run['steps'] / 1e6:.2f} M steps" for run in results)
            lines.append(f"  {side}: median {medians[side]:.1f} s; {every_run}")
        peak_gflops = usage["peak_flops"] / 1e9
        lines.append(f"  our update's products: {usage['share']:.0%} of the {peak_gflops:.0f} GFLOP/s measured")
        ratios = {f"time_to_95_vs_{side}": medians[side] / medians["ours"] for side in runs if side != "ours"}
        return Comparison(ratios, runs | usage, lines)

    def _planar(self, device: str) -> Comparison:
        note("Stepping the planar engine and gym-pusht")
        gym_pusht_python = install("gym-pusht", *GYM_PUSHT)
        compared = in_new_process("benchmarks.speed.planar:step_cost", COMPARED_SIZE, "cpu", gym_pusht_python)
        ours = compared["simulated_seconds_per_second"]
        theirs = compared["gym_pusht_simulated_seconds_per_second"]
        lines = [f"  simulated seconds per CPU-second: {ours:,.0f} with {COMPARED_SIZE:,} environments; {theirs:.0f}"]
        scaling = []
        for size in SIZES if device == "cpu" else SIZES + CUDA_SIZES:
            note(f"Stepping {size:,} planar environments")
            cost = in_new_process("benchmarks.speed.planar:step_cost", size, device)
            scaling.append(cost)
            lines.append(
                f"  {size:>9,} environments: {cost['steps_per_second'] / 1e6:6.2f} M steps a second, "
                f"{cost['simulated_seconds_per_second'] / theirs:6,.0f} times gym-pusht, "
                f"{cost['peak_memory'] / 1e6:,.0f} MB at most"
            )
        return Comparison({"planar_vs_gym_pusht": ours / theirs}, {"compared": compared, "scaling": scaling}, lines)

    def _isaaclab(self, device: str) -> Comparison:
        sides = {}
        lines = []
        for side in ("ours", "stock"):
            note(f"Running {self.trials} trials in Isaac Lab: {side}")
            result = in_new_process("benchmarks.speed.franka:measure", side == "ours", self.trials, self.seed, device)
            sides[side] = result
            low, high = result["success_interval"]
            lines.append(
                f"  {side}: {result['simulated_seconds_per_second']:.1f} simulated seconds a second; "
                f"{result['successes']}/{self.trials} succeed ({low:.1%} to {high:.1%}); "
                f"reference push {result['reference_error_degrees']:.1f}° from MuJoCo"
            )
        ratio = sides["ours"]["simulated_seconds_per_second"] / sides["stock"]["simulated_seconds_per_second"]
        return Comparison({"isaaclab_vs_stock": ratio}, sides, lines)


def hardware(device: str) -> str:
    """The names of the GPU, if it is used, and of the CPU."""
    import torch

    return describe_cpu() if device == "cpu" else f"{torch.cuda.get_device_name(device)}, {describe_cpu()}"


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(Benchmark, args=arguments, prog=program, config=(tyro.conf.FlagCreatePairsOff,)))
