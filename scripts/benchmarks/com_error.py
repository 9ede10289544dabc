"""Score the filter's estimate of the centre of mass (CoM), on engines whose physics differs from the filter's model.

The run `any` pushes the T-block, the hammer and random shapes made of boxes, with random starts, goals and CoMs.

In MuJoCo, each object stands on three to five small feet. Friction differs from foot to foot and over the table, and
poses are up to 100 ms late. Nothing was tuned on that world. On the other engines, trials are drawn as in training.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import shapely
import torch
import tyro

from benchmarks.tables_of_results import Rows, markdown, rate
from phys2real import Belief
from phys2real.control.scenarios import Scenario, choose_scenarios
from phys2real.core.processes import start_warp_quietly
from phys2real.core.terminal import Progress
from phys2real.estimation.prior import shape_prior
from phys2real.evaluation.outcomes import Outcome, judge
from phys2real.evaluation.trials import WorldOpener, run_trials, standard_trials
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, polar, rotate, to_base_frame
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import PushObject, flat_object, load_object, read_polygon
from phys2real.runs.info import TrialEngine
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.mujoco_world import MujocoWorld, UnevenSupport
from phys2real.sim.world import World, WorldSetup
from phys2real.task.protocol import StandardTrial
from phys2real.task.settings import TaskSettings
from phys2real.task.state import Conditions

type Variant = Literal["no prior", "wrong prior", "probe", "control steps only"]
"""A kind of trial. In the last one, the filter gets none of the poses that are tracked between two control steps."""
type Box = tuple[float, float, float, float]
"""The least x and y, and the greatest [m]."""

VARIANTS: tuple[Variant, ...] = ("no prior", "wrong prior", "probe")
SECONDS = 40.0
ENGINE_NAMES = {"mujoco": "MuJoCo, on random feet", "isaaclab": "Franka in Isaac Lab", "planar": "Planar"}
_SIGMAS_OF_90_PERCENT = 1.645
_BUILT_IN: dict[str, list[Box]] = {
    "tblock": [(-0.025, -0.1, 0.025, 0.05), (-0.1, 0.05, 0.1, 0.1)],
    "hammer": [(-0.015, -0.165, 0.015, 0.13), (-0.065, 0.13, 0.065, 0.165)],
}


def _object_of_boxes(name: str, boxes: Sequence[Box]) -> PushObject:
    union = shapely.union_all([shapely.box(*box) for box in boxes]).simplify(1e-6)
    return flat_object(name, read_polygon(union.exterior.coords, "outline"), height=0.03, mass=0.4)


def built_in_shape(name: str) -> PushObject:
    """The T-block, or the hammer with a square claw. Its CoM is drawn as for the built-in object."""
    return _object_of_boxes(name, _BUILT_IN[name]).model_copy(update={"com_region": load_object(name).com_region})


def generated_shape(seed: int) -> PushObject:
    """A bar of 12 to 26 cm with up to two others across it: a slab, a T, an L, a U, a Z, a cross, or a mixture."""
    random = np.random.default_rng([seed, 0])
    long = random.uniform(0.12, 0.26)
    crossbars = random.integers(3)
    wide = long * (random.uniform(0.2, 0.35) if crossbars else random.uniform(0.4, 0.9))
    boxes = [(-wide / 2, -long / 2, wide / 2, long / 2)]
    for end in (1, -1)[:crossbars]:
        thick = long * random.uniform(0.18, 0.3)
        reach = long * random.uniform(0.5, 0.9)
        left = -wide / 2 - (reach - wide) * random.choice([0.0, 1.0, random.random()])
        middle = end * (long - thick) / 2 * random.choice([1.0, random.uniform(0.4, 1.0)])
        boxes.append((left, middle - thick / 2, left + reach, middle + thick / 2))
    return _object_of_boxes(f"boxes-{seed}", [tuple(np.round(box, 4).tolist()) for box in boxes])


def _points_in(region: shapely.Polygon, count: int, random: np.random.Generator) -> Array:
    """Points (count, 2) that are uniform over the region."""
    low, high = np.reshape(region.bounds, (2, 2))
    points = random.uniform(low, high, (200 * count, 2))
    return points[shapely.contains_xy(region, *points.T)][:count]


def _wrong_prior(obj: PushObject, com: Array, seed: int) -> Belief:
    """A prior that is 8 cm from the CoM and claims a sigma of 1 cm. It lies as near the object's hull as it can."""
    means = com + polar(0.08, np.random.default_rng([seed, 2]).uniform(0, math.tau, 64))
    outside = shapely.distance(shapely.Polygon(obj.outline).convex_hull, shapely.points(means))
    return Belief(means[outside.argmin()], (0.01, 0.01))


def _draw_com_and_feet(obj: PushObject, random: np.random.Generator) -> tuple[Array, Array]:
    """A CoM (2,), and 3 to 5 feet (m, 2) under the object. The CoM is at least 4 mm inside the feet's hull."""
    underside = shapely.Polygon(obj.outline).buffer(-0.003)
    while True:
        (com,) = _points_in(shapely.Polygon(obj.com_region), 1, random)
        count = int(random.integers(3, 6))
        for feet in _points_in(underside, 200 * count, random).reshape(-1, count, 2):
            if shapely.MultiPoint(feet).convex_hull.buffer(-0.004).contains(shapely.Point(com)):
                return com, feet


def _draw_trial_on_feet(obj: PushObject, seed: int) -> tuple[dict[str, Any], UnevenSupport]:
    """One trial in MuJoCo: its fields of `Conditions` by name, and the object's feet."""
    random = np.random.default_rng([seed, 1])
    task = TaskSettings()

    def draw_pose() -> Pose:
        (centroid,) = _points_in(task.goal_area.region.buffer(-0.001), 1, random)
        yaw = random.uniform(-math.pi, math.pi)
        x, y = (centroid - rotate(obj.centroid[:2], yaw)).tolist()
        return x, y, yaw

    com, feet = _draw_com_and_feet(obj, random)
    goal, start = draw_pose(), draw_pose()
    beside = shapely.Polygon(to_base_frame(obj.outline, start)).buffer(0.04).exterior.buffer(0.01)
    fields: dict[str, Any] = {
        "com": com,
        "goal": goal,
        "start": start,
        "rod_start": _points_in(beside & task.workspace.region, 1, random)[0],
        "mass": random.uniform(0.2, 1.0),
        "table_friction": random.uniform(0.3, 0.7),
        "rod_friction": random.uniform(0.2, 0.8),
        "tracking_lag": random.uniform(0.03, 0.08),
    }
    support = UnevenSupport(
        feet,
        foot_friction=1 + 0.1 * random.uniform(-1, 1, len(feet)),
        waves=polar(math.tau / 0.3, random.uniform(0, math.tau, 2)),
        amplitude=0.2,
    )
    fields |= {
        "pose_latency": random.uniform(0, 0.1),
        "command_latency": random.uniform(0, 0.04),
        "position_noise": random.uniform(0, 0.001),
        "yaw_noise": random.uniform(0, math.radians(0.6)),
    }
    return fields, support


def trials_on_feet(run: ConfiguredRun, seeds: range) -> tuple[Conditions, list[UnevenSupport]]:
    """The conditions of one MuJoCo trial for each seed, and the feet on which the run's object stands in each."""
    conditions = standard_trials(run, choose_scenarios(run.obj), len(seeds), seeds.start)
    fields, supports = zip(*(_draw_trial_on_feet(run.obj, seed) for seed in seeds), strict=True)
    for name in fields[0]:
        getattr(conditions, name).copy_(torch.tensor(np.array([each[name] for each in fields])))
    return conditions, list(supports)


def _open_on_feet(supports: Sequence[UnevenSupport], setup: WorldSetup) -> AbstractContextManager[World]:
    return nullcontext(MujocoWorld(setup, supports))


class _Batch(NamedTuple):
    """Variants whose trials can run side by side."""

    variants: tuple[Variant, ...]
    method: str
    seconds: float
    """The time to reach the goal, after any probing [s]."""
    sends_trails: bool = True


_BATCHES = (
    _Batch(("no prior", "wrong prior"), "filter", SECONDS),
    _Batch(("probe",), "probe", 0.0),
    _Batch(("control steps only",), "filter", SECONDS, sends_trails=False),
)


def _push(
    run: ConfiguredRun, engine: TrialEngine, seeds: range, variants: Sequence[Variant]
) -> Iterator[tuple[str, Outcome]]:
    """Run one trial for each seed and variant, and yield its variant and outcome. All variants meet the same trials."""
    if engine == "mujoco":
        drawn, supports = trials_on_feet(run, seeds)
    else:
        drawn, supports = standard_trials(run, choose_scenarios(run.obj), len(seeds), seeds.start), []
    for batch in _BATCHES:
        chosen = [variant for variant in batch.variants if variant in variants]
        if not chosen:
            continue
        scenarios = [
            Scenario(
                name, None, _wrong_prior(run.obj, com, seed) if name == "wrong prior" else shape_prior(run.obj), ""
            )
            for name in chosen
            for com, seed in zip(drawn.com.numpy(), seeds, strict=True)
        ]
        world: TrialEngine | WorldOpener = partial(_open_on_feet, supports * len(chosen)) if supports else engine
        for done in run_trials(
            run,
            scenarios,
            [batch.method],
            drawn.rows(torch.arange(len(seeds)).repeat(len(chosen))),
            engine=world,
            steps=round(batch.seconds * run.settings.rate),
            seed=0,
            device="cpu",
            sends_trails=batch.sends_trails,
        ):
            yield done.scenario.name, judge(done.episodes[0], run, batch.seconds)


def _figures(outcomes: Sequence[Outcome]) -> list[str]:
    """The RMS error on each axis, the coverage, and the median distance. Intervals are from a bootstrap of trials."""
    errors, sigmas = 1000 * np.array([outcome.final_com for outcome in outcomes], float).swapaxes(0, 1)
    is_covered = np.abs(errors) < _SIGMAS_OF_90_PERCENT * sigmas
    resampled = np.random.default_rng(0).integers(len(errors), size=(1000, len(errors)))
    rms_interval = np.percentile(np.sqrt(np.square(errors[resampled]).mean(axis=(1, 2))), (2.5, 97.5))
    coverage_interval = np.percentile(100 * is_covered[resampled].mean(axis=(1, 2)), (2.5, 97.5))
    return [
        "{:.1f} mm ({:.1f}-{:.1f})".format(np.sqrt(np.square(errors).mean()), *rms_interval),
        "{:.0%} ({:.0f}-{:.0f})".format(is_covered.mean(), *coverage_interval),
        f"{np.median(np.linalg.norm(errors, axis=1)):.1f} mm",
    ]


def measure(
    engine: TrialEngine = "mujoco",
    run: str = "any",
    variants: tuple[Variant, ...] = VARIANTS,
    shapes: int = 18,
    trials: int = 8,
    seed: int = 5000,
) -> Rows:
    """Measure the error of the estimate at the end of each trial.

    Args:
        engine: The simulator.
        run: A run that takes any object.
        variants: The kinds of trial. The wrong prior is 8 cm off and claims 1 cm. Probing lasts for 60 s.
        shapes: How many random shapes are pushed, besides the T-block and the hammer.
        trials: The number of trials for each object and variant.
        seed: The first shape's seed. Seeds below 1000 were used in development.
    """
    start_warp_quietly()
    objects = [*map(built_in_shape, _BUILT_IN), *map(generated_shape, range(seed, seed + shapes))]
    opened = ConfiguredRun.open(run).with_protocol(trial=StandardTrial(random=True))
    outcomes = defaultdict(list)
    with Progress() as progress:
        for number, obj in enumerate(objects):
            first = 1000 * (seed + number)
            with tempfile.TemporaryDirectory() as folder:
                write_prism_folder(Path(folder), obj)
                for name, outcome in _push(opened.with_object(folder), engine, range(first, first + trials), variants):
                    outcomes[name].append(outcome)
            progress.show(f"CoM error ({engine}), object", number + 1, len(objects))

    rows = [["Engine", "Trial", "RMS error on each axis", "Coverage of the 90% interval", "Median distance", "Success"]]
    for name, own in outcomes.items():
        success = "" if name == "probe" else rate(sum(outcome.success for outcome in own), len(own))
        rows.append([ENGINE_NAMES[engine], name, *_figures(own), success])
    return rows


def com_error_table(data: Path, work: Path) -> Rows:
    """The error of the estimate in MuJoCo, over 160 trials of 20 objects. It reads and keeps no files."""
    return measure("mujoco")


def com_error_in_isaac_lab_table(data: Path, work: Path) -> Rows:
    """The error of the estimate on the Franka, over 128 trials of 8 objects. It reads and keeps no files."""
    return measure("isaaclab", shapes=6, trials=16)


def cli(arguments: list[str], program: str) -> int:
    print(markdown(tyro.cli(measure, args=arguments, prog=program)))
    return 0
