"""Measure how long `Controller.step` takes for `fused` on one core, and how soon `deploy` is ready to move."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

from phys2real import Controller
from phys2real.files import write_json
from phys2real.methods.cases import choose_cases
from phys2real.robot.cell import EXAMPLE_CELL
from phys2real.robot.sim.director import DEFAULT_CELL, start_simulator
from phys2real.robot.sim.staging import true_calibration
from phys2real.runs.run import Run

STEP_BUDGET, READY_BUDGET = 0.002, 5.0


def step_times(run: Run, steps: int, pause: float) -> list[float]:
    """After a pause, as on a robot, the networks are no longer in the processor's cache."""
    controller = Controller(run, choose_cases(run.obj)[0].prior, "fused")
    controller.reset(run.settings.trial_goal)
    random, cores, times = np.random.default_rng(0), os.sched_getaffinity(0), []
    os.sched_setaffinity(0, {min(cores)})
    for _ in range(steps):
        pose, rod = random.normal((0.5, 0.2, 1.0), 0.01).tolist(), random.normal((0.45, 0.3), 0.01).tolist()
        if pause:
            time.sleep(pause)
        began = time.perf_counter()
        controller.step(pose, rod)
        times.append(time.perf_counter() - began)
    os.sched_setaffinity(0, cores)
    return times


def wall_time(*arguments: str | Path) -> float:
    began = time.perf_counter()
    subprocess.run(arguments, check=True, capture_output=True)
    return time.perf_counter() - began


def main(run: str = "tblock", /, steps: int = 3000, repeats: int = 5) -> None:
    """Ready-to-move is a whole `deploy --dry-run`: start, load, connect, check and exit."""
    opened = Run.open(run)
    for name, pause in (("back to back", 0.0), ("after a pause", 0.01)):
        median, slow = np.percentile(step_times(opened, steps, pause), (50, 99))
        print(f"Controller.step, {name}: median {1000 * median:.2f} ms, 99th percentile {1000 * slow:.2f} ms", end="")
        print(f" ({slow / STEP_BUDGET:.2f} of its budget, {slow / opened.settings.period:.2%} of a period)")

    deploy = (Path(sys.executable).with_name("phys2real"), "deploy", run, "--dry-run", "--robot")
    bare = (sys.executable, "-c", "import franky; from phys2real import Controller")
    imports = statistics.median(wall_time(*bare) for _ in range(repeats))
    times = {"starting the simulated cell too": [wall_time(*deploy, "sim") for _ in range(repeats)]}
    with start_simulator() as director, tempfile.TemporaryDirectory() as folder:
        host, tracker = director.build(DEFAULT_CELL, opened.obj, opened.object_folder)
        director.pace.close()
        text = EXAMPLE_CELL.read_text().replace("127.0.0.1", tracker.address).replace("5005", str(tracker.port))
        (cell := Path(folder, "cell.toml")).write_text(text.replace("realtime = true", "realtime = false"))
        calibration = true_calibration(DEFAULT_CELL, opened.obj).model_dump()
        write_json(cell.with_name("calibration.json"), {**calibration, "simulated": False})
        times["an arm that is already on"] = [wall_time(*deploy, host, "--cell", cell) for _ in range(repeats)]
    for name, seconds in times.items():
        ready = statistics.median(seconds)
        print(f"Ready to move, {name}: {ready:.1f} s", end="")
        print(f" ({ready / READY_BUDGET:.2f} of its budget, {ready / imports:.1f} times the bare imports)")


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
