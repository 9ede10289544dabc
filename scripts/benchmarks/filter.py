"""Measure the filter on real pushes, and what it costs."""

import itertools
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import numpy as np
import shapely
import tyro
from scipy import stats

from benchmarks.com_error import built_in_shape, trials_on_feet
from benchmarks.machine import on_one_core
from benchmarks.real_pushes import DEFAULT_DATA, PUSHER_RADIUS, TRUE_COM, import_triangle, log_paths
from phys2real import Belief, Controller
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.logs.reading import Log, read_log
from phys2real.core.terminal import note
from phys2real.estimation.identification import infer_com, pushes_in
from phys2real.estimation.prior import shape_prior
from phys2real.estimation.system_id.replay import ReplayModel
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import length, rotate, to_base_frame
from phys2real.objects.model import PushObject
from phys2real.runs.run import Run
from phys2real.sim.environment import sensor_model, servo_model
from phys2real.sim.mujoco_world import MujocoWorld
from phys2real.sim.rollout import rollout
from phys2real.sim.sensors import Trail
from phys2real.sim.world import WorldSetup

PRIOR_MEANS = TRUE_COM + rotate(np.array([0.04, 0.0]), np.arange(8) * np.pi / 4)
"""The means (8, 2) of the priors [m], on a circle around the true centre of mass (CoM)."""
PRIOR_SIGMA = 0.03
BIASES = np.arange(0.0, 1.55, 0.1)
"""The values of the filter's `rough_bias` that are tried."""
FOLDS = 5
STEP_BUDGET = 0.04
"""The time [s] that the figure `of_budget` is a share of."""


class Estimates(NamedTuple):
    """The filter's final beliefs about one log, as arrays (biases, priors, 2) in metres."""

    error: Array
    sigma: Array

    @property
    def log_scores(self) -> Array:
        """(biases,): the mean log density of the true CoM."""
        return stats.norm.logpdf(self.error, scale=self.sigma).mean(axis=(1, 2))


def estimate(obj: PushObject, log: Log) -> Estimates:
    """Filter the whole log, and read the belief from each prior with each bias."""
    estimator = infer_com(obj, [log], shape_prior(obj), PUSHER_RADIUS, lambda *_: None).filter
    beliefs = []
    for bias, prior_mean in itertools.product(BIASES, PRIOR_MEANS):
        estimator.rough_bias = bias
        estimator.prior = Belief(prior_mean, (PRIOR_SIGMA, PRIOR_SIGMA))
        estimator.read()
        beliefs.append((estimator.belief.mean, estimator.belief.sigma))
    means, sigmas = np.reshape(beliefs, (len(BIASES), -1, 2, 2)).transpose(2, 0, 1, 3)
    return Estimates(means - TRUE_COM, sigmas)


def accuracy(obj: PushObject, logs: list[Log]) -> dict[str, Any]:
    """Score the estimates of the CoM.

    The bias is the one number that is fitted to real pushes, so each log gets the one that suits the others best.
    """
    estimates = [estimate(obj, log) for log in logs]
    scores = np.array([each.log_scores for each in estimates])
    files = {}
    all_distances_mm = []
    for number, log in enumerate(logs):
        best = np.delete(scores, number, axis=0).sum(axis=0).argmax()
        error = estimates[number].error[best]
        sigma = estimates[number].sigma[best]
        distances_mm = 1000 * length(error)
        all_distances_mm.append(distances_mm)
        files[log.path.stem] = {
            "bias": BIASES[best],
            "median_mm": np.median(distances_mm),
            "sigma_mm": 1000 * sigma.mean(),
            "priors_inside_2_sigma": int((np.abs(error) < 2 * sigma).all(axis=1).sum()),
        }
    best_for_all = scores.sum(axis=0).argmax()
    return {"files": files, "median_mm": np.median(all_distances_mm), "bias_for_all": BIASES[best_for_all]}


def prediction_errors(obj: PushObject, log: Log) -> Array:
    """Predict each fold of the log with parameters that are fitted on the others.

    There is a row for each push: the error at the centroid [mm], at the origin [mm] and in yaw [°].
    """
    errors = []
    for fold in range(FOLDS):
        others = [episode for number, episode in enumerate(log.episodes) if number % FOLDS != fold]
        fitted = infer_com(obj, [replace(log, episodes=others)], shape_prior(obj), PUSHER_RADIUS, lambda *_: None)
        held_out = pushes_in(replace(log, episodes=log.episodes[fold::FOLDS]), obj, PUSHER_RADIUS)
        predicted = ReplayModel(obj, PUSHER_RADIUS, fitted.filter.likeliest().mechanics).one_step(held_out)[:, 0]

        x_error, y_error, yaw_error = (predicted - held_out.motion).T
        at_centroid = length(to_base_frame(TRUE_COM, predicted) - to_base_frame(TRUE_COM, held_out.motion))
        at_origin = np.hypot(x_error, y_error)
        errors.append(np.column_stack([1000 * at_centroid, 1000 * at_origin, np.degrees(np.abs(yaw_error))]))
    return np.vstack(errors)


def identification_seconds(obj: PushObject, log: Log) -> dict[int, float]:
    """The time that `infer_com` takes, for each number of pushes, on longer and longer repetitions of a log."""
    seconds = {}
    for repeats in (1, 4, 16):
        # Each copy's yaw differs a little, or it would count once.
        copies = [
            replace(episode, pose=episode.pose + np.array([0, 0, 1e-5 * copy]))
            for copy in range(repeats)
            for episode in log.episodes
        ]
        began = time.perf_counter()
        infer_com(obj, [replace(log, episodes=copies)], shape_prior(obj), PUSHER_RADIUS, lambda *_: None)
        seconds[len(copies)] = time.perf_counter() - began
    return seconds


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
    run = Run.open("any").with_object(obj.outline)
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
            world = MujocoWorld(WorldSetup(obj, run.object_folder, run.settings, conditions, (), [()]), supports)
            controller.reset(conditions.goal[0].tolist())
            models = sensor_model(conditions), servo_model(conditions, run.settings)
            steps = rollout(world, timed_step, *models, controller.period, seed)
            for _ in range(round(seconds / controller.period) + 1):
                next(steps)
    return np.array(times)


@dataclass(frozen=True)
class BenchmarkFilter:
    """Measure the filter on real pushes, and what it costs. It takes about 3 minutes."""

    data: Path = DEFAULT_DATA
    """The real data sets; see docs/development.md."""
    parts: tuple[Literal["pushes", "step"], ...] = ("pushes", "step")
    """What to measure."""
    objects: tuple[Literal["tblock", "hammer", "jagged tblock"], ...] = ("tblock", "hammer", "jagged tblock")
    """The objects for which `Controller.step` is timed."""

    def run(self, stdout: TextIO) -> None:
        measures = {"pushes": self._pushes, "step": self._step}
        print_json(stdout, {part: measures[part]() for part in self.parts})

    def _pushes(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            obj = import_triangle(self.data, Path(folder))
        logs = [read_log(path, obj.gyration_radius) for path in log_paths(self.data)]
        note("Estimating, then predicting.")
        figures = accuracy(obj, logs)
        errors = {log.path.stem: prediction_errors(obj, log) for log in logs}
        errors["all"] = np.vstack(list(errors.values()))
        figures["prediction_mm_mm_degrees"] = {name: np.median(rows, axis=0).tolist() for name, rows in errors.items()}
        figures["seconds_for_pushes"] = identification_seconds(obj, logs[0])
        return figures

    def _step(self) -> dict[str, Any]:
        figures = {}
        for name, method in itertools.product(self.objects, ("filter", "probe")):
            median, slow = np.percentile(step_times(name, method, pause=0.02), (50, 99))
            found = {"median_ms": 1000 * median, "99th_ms": 1000 * slow, "of_budget": slow / STEP_BUDGET}
            figures[f"{name} {method}"] = found
        return figures


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(BenchmarkFilter, args=arguments, prog=program))
