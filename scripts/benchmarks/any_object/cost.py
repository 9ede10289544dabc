"""Measure, on one core, how long `Controller` takes to load a new outline of 128 corners, and to make a step."""

import subprocess
import sys
import time

import numpy as np
import torch
import tyro

from benchmarks.machine import describe_cpu, on_one_core
from phys2real import Controller
from phys2real.core.processes import start_warp_quietly
from phys2real.geometry.poses import polar
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.task.action import target_to_action
from phys2real.task.settings import TaskSettings

_ANGLES = np.linspace(0, 2 * np.pi, 128, endpoint=False)
OUTLINE = polar(0.08 + 0.025 * np.cos(3 * _ANGLES) + 0.015 * np.sin(2 * _ANGLES), _ANGLES).tolist()
STEPS = 50
_LOADING = """
import time
began = time.perf_counter()
from phys2real import Controller
imported = time.perf_counter()
Controller.load({run!r}, method={method!r}, object={outline}).reset((0.5, 0.0, 0.0))
print(imported - began, time.perf_counter() - imported)
"""


def loading_times(run: str, method: str) -> tuple[float, float]:
    """In a new process: the seconds to import the package, and then to load and reset."""
    program = _LOADING.format(run=run, method=method, outline=OUTLINE)
    printed = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    importing, loading = map(float, printed.split()[-2:])
    return importing, loading


def step_times(controller: Controller, trials: int) -> list[float]:
    """The seconds that each step takes, while the controller pushes on the planar engine."""
    env = PlanarEnv(PushTask(controller.run.obj, TaskSettings(), 1, "cpu"), STEPS + 1, groups=())
    times = []
    for _ in range(trials):
        env.reset()
        controller.reset(env.state.goal[0].tolist())
        for _ in range(STEPS):
            pose = env.state.frame.object_pose[0].tolist()
            rod = env.state.rod[0].tolist()
            began = time.perf_counter()
            target = controller.step(pose, rod)
            times.append(time.perf_counter() - began)
            env.step(target_to_action(torch.tensor([target]), env.state))
    return times


def main(run: str = "any", /, methods: tuple[str, ...] = ("fused", "filter"), trials: int = 20) -> None:
    """Time loading, with Warp's kernels already compiled, and stepping."""
    start_warp_quietly()
    print(describe_cpu())
    for method in methods:
        with on_one_core():
            median, slow = np.percentile(
                step_times(Controller.load(run, method=method, object=OUTLINE), trials), (50, 99)
            )
            importing, loading = np.median([loading_times(run, method) for _ in range(3)], axis=0)
        print(
            f"{method}: load {loading:.2f} s ({loading / importing:.1f} times the import); "
            f"step {1000 * median:.1f} ms, and {1000 * slow:.1f} ms at the 99th percentile"
        )


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
