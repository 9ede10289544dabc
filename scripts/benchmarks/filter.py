"""Time the controller's step with the methods that run the filter. It must stay far below a control period."""

import itertools
import time
from typing import Literal

import numpy as np
import shapely
import tyro

from benchmarks.com_error import built_in_shape, trials_on_feet
from benchmarks.machine import on_one_core
from benchmarks.tables_of_results import Rows, markdown
from phys2real import Controller
from phys2real.core.processes import start_warp_quietly
from phys2real.core.terminal import note
from phys2real.estimation.prior import shape_prior
from phys2real.geometry.arrays import Array
from phys2real.objects.model import PushObject
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.environment import sensor_model, servo_model
from phys2real.sim.mujoco_world import MujocoWorld
from phys2real.sim.rollout import pushing_one, rollout
from phys2real.sim.sensors import Trail
from phys2real.sim.world import WorldSetup


def _jagged(obj: PushObject) -> Array:
    """The outline with about 60 corners that all count, as a scan's may have."""
    corners = shapely.get_coordinates(shapely.Polygon(obj.outline).segmentize(0.014))[:-1]
    return corners + 0.0004 * (-1) ** np.arange(len(corners))[:, None]


def step_times(name: str, method: str, pause: float) -> Array:
    """Time each `Controller.step` [s] on one core, in MuJoCo, with poses at 50 Hz.

    Args:
        name: "tblock" or "hammer". With "jagged " before it, the controller is given an outline of many corners.
        method: The method. Trials last for 60 s with `probe`, and otherwise for the 16 s in which most pushing is done.
        pause: How long the process sleeps before each step, as it would beside an arm [s].
    """
    obj = built_in_shape(name.removeprefix("jagged "))
    run = ConfiguredRun.open("any").with_object(obj.outline)
    controller = Controller.load(
        "any", shape_prior(obj), method, object=_jagged(obj) if "jagged" in name else obj.outline
    )
    times = []

    def timed_step(object_pose: Array, pusher: Array, trail: Trail) -> Array:
        between = np.column_stack([trail.age, trail.object_pose[0], trail.pusher[0]])
        time.sleep(pause)
        began = time.perf_counter()
        target = controller.step(object_pose[0], pusher[0], between)
        times.append(time.perf_counter() - began)
        return np.array([target])

    seconds, trials = (60.0, 4) if method == "probe" else (16.0, 16)
    with on_one_core():
        for seed in range(trials):
            conditions, supports = trials_on_feet(run, range(seed, seed + 1))
            setup = WorldSetup.drawn([(obj, run.object_folder)], run.settings, conditions, (), [()])
            world = MujocoWorld(setup, supports)
            controller.reset(conditions.goal[0].tolist())
            models = sensor_model(conditions), servo_model(conditions, run.settings)
            steps = rollout(world, pushing_one(timed_step), *models, controller.period, seed)
            for _ in range(round(seconds / controller.period) + 1):
                next(steps)
    return np.array(times)


def measure(
    objects: tuple[Literal["tblock", "hammer", "jagged tblock"], ...] = ("tblock", "hammer", "jagged tblock"),
    methods: tuple[str, ...] = ("filter", "probe"),
    pause: float = 0.02,
) -> Rows:
    """Time `Controller.step` on one core. This takes about 3 minutes.

    Args:
        objects: The objects to push. The jagged one has about 60 corners, as a scanned outline may.
        methods: The methods to time.
        pause: How long the process sleeps before each step, as it would beside an arm [s].
    """
    start_warp_quietly()
    rows = [["Object", "Method", "Median", "99th percentile"]]
    for name, method in itertools.product(objects, methods):
        note(f"Timing {method} with the {name}.")
        percentiles = np.percentile(step_times(name, method, pause), (50, 99))
        rows.append([name, method, *(f"{1000 * seconds:.1f} ms" for seconds in percentiles)])
    return rows


def cli(arguments: list[str], program: str) -> int:
    print(markdown(tyro.cli(measure, args=arguments, prog=program)))
    return 0
