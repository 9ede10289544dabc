"""Run a benchmark. With no name it measures the speed of training; NAME --help lists another's options."""

import importlib
import sys
from typing import NamedTuple


class Benchmark(NamedTuple):
    module: str
    """A module of `benchmarks` with a function `cli(arguments, program)`, which returns the exit status."""
    summary: str


BENCHMARKS = {
    "results": Benchmark("results", "the tables of docs/results.md, in under an hour"),
    "objects": Benchmark("any_object.held_out", "the run `any` on household objects and letters"),
    "topple": Benchmark("topple", "which objects are refused as likely to topple, and which do in plain MuJoCo"),
    "foot": Benchmark("tidy.foot", "upright, tall objects in plain MuJoCo, with the foot and with the rod"),
    "tidy": Benchmark("tidy.mujoco", "several objects change places or are sorted, in plain MuJoCo"),
    "tidy-isaaclab": Benchmark("tidy.isaaclab", "the Franka makes three objects change places, in Isaac Lab"),
    "tidy-client": Benchmark("tidy.real_client", "three objects change places through the real client, by depth alone"),
    "pusht": Benchmark("outside.pusht", "the run `any` in gym-pusht, by that environment's own rule"),
    "maniskill": Benchmark("outside.maniskill", "the run `any` in ManiSkill's PushT-v1, by its own rule"),
    "fetch": Benchmark("outside.fetch", "the run `any` in Gymnasium-Robotics' FetchPush, by its own rule"),
    "mpc": Benchmark("mpc", "the method `mpc` on the standard trial, and the time of its step"),
    "obstacles": Benchmark("obstacles", "the run `any` in generated clutter and at gates, and the cost of planning"),
    "filter": Benchmark("filter", "the time that a control step takes with the filter"),
    "com-error": Benchmark("com_error", "the estimate of the centre of mass in MuJoCo, or on the Franka"),
    "diagnose": Benchmark("diagnose", "`diagnose` on simulated logs with a planted flaw, and weighing"),
    "depth": Benchmark("depth.main", "the depth tracker on real frames and in the simulated cell"),
    "tracking": Benchmark("tidy.tracking", "the depth tracker's time, errors and swaps with four objects"),
    "crowded": Benchmark("depth.crowded", "trials among obstacles and edges that only the depth camera finds"),
    "prior": Benchmark("prior", "the vision prior on rendered objects whose centre of mass is known"),
    "scan": Benchmark("scan", "the accuracy and cost of `scan` on real photos"),
    "release": Benchmark("release", "the time of `train` and `eval` with this code, against another checkout's"),
    "kills": Benchmark("kills", "whether `train` survives being killed again and again"),
    "real-client": Benchmark("real_client", "household objects through the arm's real client, in the simulated cell"),
    "franka-sim": Benchmark("franka_sim_trial", "one trial on a second simulator of the arm's protocol"),
}
PROGRAM = "scripts/benchmark.py"


def print_benchmarks() -> None:
    print(f"usage: {PROGRAM} [NAME] [OPTIONS]\n\n{__doc__}\n")
    for name, benchmark in BENCHMARKS.items():
        print(f"  {name:<12}{benchmark.summary}")
    print()


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        if "-h" in arguments or "--help" in arguments:
            print_benchmarks()
        return importlib.import_module("benchmarks.training").cli(arguments, PROGRAM)

    name, *options = arguments
    if name not in BENCHMARKS:
        print(f"There is no benchmark {name!r}. Give none, or one of: {', '.join(BENCHMARKS)}.", file=sys.stderr)
        return 2
    return importlib.import_module(f"benchmarks.{BENCHMARKS[name].module}").cli(options, f"{PROGRAM} {name}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
