"""Measure how long `Controller.step` takes for `fused` on one core, and how soon `deploy` is ready to move."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tyro

from benchmarks.machine import on_one_core
from phys2real import Controller
from phys2real.control.cases import choose_cases
from phys2real.core.files import write_json
from phys2real.hardware.cell import EXAMPLE_CELL
from phys2real.hardware.simulated_cell.client import DEFAULT_CELL, start_simulator
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.runs.run import Run


def step_times(run: Run, steps: int, pause: float) -> list[float]:
    """The time of each step [s]. After a `pause` [s], as on a robot, the networks have left the processor's cache."""
    controller = Controller(run, choose_cases(run.obj)[0].prior, "fused")
    controller.reset(run.settings.trial_goal)
    random = np.random.default_rng(0)
    times = []
    with on_one_core():
        for _ in range(steps):
            pose = random.normal((0.5, 0.2, 1.0), 0.01).tolist()
            rod = random.normal((0.45, 0.3), 0.01).tolist()
            if pause:
                time.sleep(pause)
            began = time.perf_counter()
            controller.step(pose, rod)
            times.append(time.perf_counter() - began)
    return times


def median_wall_time(command: Sequence[str | Path], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


@contextmanager
def running_arm(run: Run) -> Iterator[tuple[str, Path]]:
    """Start a simulated cell that `deploy` takes for hardware. Yield the arm's address and the cell file."""
    with start_simulator() as director, tempfile.TemporaryDirectory() as folder:
        host, tracker = director.build(DEFAULT_CELL, run.obj, run.object_folder)
        director.pace.close()
        text = EXAMPLE_CELL.read_text().replace("127.0.0.1", tracker.address).replace("5005", str(tracker.port))
        cell_file = Path(folder, "cell.toml")
        cell_file.write_text(text.replace("realtime = true", "realtime = false"))
        calibration = true_calibration(DEFAULT_CELL, run.obj).model_dump()
        write_json(Path(folder, "calibration.json"), {**calibration, "simulated": False})
        yield host, cell_file


def main(run: str = "tblock", /, steps: int = 3000, repeats: int = 5) -> None:
    """Time a control step, and a whole `deploy --dry-run`, which starts, loads, connects, checks and exits."""
    opened = Run.open(run)
    for name, pause in (("back to back", 0.0), ("after a pause", 0.01)):
        median, slow = np.percentile(step_times(opened, steps, pause), (50, 99))
        print(
            f"Controller.step, {name}: median {1000 * median:.2f} ms, 99th percentile {1000 * slow:.2f} ms "
            f"({slow / opened.settings.period:.2%} of a period)"
        )

    imports = median_wall_time([sys.executable, "-c", "import franky; from phys2real import Controller"], repeats)
    dry_run = (Path(sys.executable).with_name("phys2real"), "deploy", run, "--dry-run")
    ready = {"starting the simulated cell too": median_wall_time([*dry_run, "--robot", "sim"], repeats)}
    with running_arm(opened) as (host, cell_file):
        ready["an arm that is already on"] = median_wall_time([*dry_run, "--robot", host, "--cell", cell_file], repeats)
    for name, seconds in ready.items():
        print(f"Ready to move, {name}: {seconds:.1f} s ({seconds / imports:.1f} times the bare imports)")


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
