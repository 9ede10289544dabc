"""Measure the filter on real pushes, and what it costs."""

import os
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np
import tyro
from scipy import stats

from phys2real import Controller
from phys2real.cli.main import execute
from phys2real.cli.output import print_json
from phys2real.episodes.log_reading import Log, read_log
from phys2real.errors import InputError
from phys2real.estimation.filter import Filter
from phys2real.estimation.identification import SAMPLES, infer_com, pushes_in
from phys2real.estimation.likelihood import Hypotheses, Likelihood
from phys2real.estimation.prior import shape_prior
from phys2real.evaluation.protocol import standard_trials
from phys2real.evaluation.trials import run_trials
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import rotate
from phys2real.methods.cases import choose_cases
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.model import PushObject
from phys2real.runs.run import Run
from phys2real.terminal import note

TRUTH, MASS, PUSHER_RADIUS = np.array([0.05, 0.05]), 1.518, 0.001
"""Of the triangle of Zhou, Paolini, Bagnell and Mason."""
PRIOR_MEANS = TRUTH + rotate(np.array([0.04, 0.0]), np.arange(8) * np.pi / 4)
BIASES = np.arange(0.0, 1.55, 0.1)
FOLDS = 5
STEP_BUDGET = 0.02


def estimates(obj: PushObject, log: Log) -> Array:
    """(biases, error | sigma, priors, x | y)"""
    estimator = Filter(Likelihood(obj, PUSHER_RADIUS), PRIOR_MEANS, np.full_like(PRIOR_MEANS, 0.03), SAMPLES)
    pushes, tables, found = pushes_in(log, obj, PUSHER_RADIUS), np.arange(len(PRIOR_MEANS)), []
    for row in range(len(pushes)):
        estimator.update(tables, pushes.rows(np.full(len(tables), row)))
    for estimator.rough_bias in BIASES:
        estimator.read(tables)
        found.append((estimator.mean - TRUTH, estimator.sigma.copy()))
    return np.array(found)


def accuracy(obj: PushObject, logs: list[Log]) -> dict[str, Any]:
    """The bias is the one number that is fitted to real pushes. Each file gets the one that suits the others best."""
    found = np.array([estimates(obj, log) for log in logs])
    scores = stats.norm.logpdf(found[:, :, 0], scale=found[:, :, 1]).mean(axis=(2, 3))
    files, distances = {}, []
    for number, log in enumerate(logs):
        best = np.delete(scores, number, axis=0).sum(axis=0).argmax()
        errors, sigmas = found[number, best]
        distances.append(1000 * np.linalg.norm(errors, axis=1))
        files[log.path.stem] = {
            "bias": BIASES[best],
            "median_mm": np.median(distances[-1]),
            "sigma_mm": 1000 * sigmas.mean(),
            "priors_inside_2_sigma": int((np.abs(errors) < 2 * sigmas).all(axis=1).sum()),
        }
    return {"files": files, "median_mm": np.median(distances), "bias_for_all": BIASES[scores.sum(axis=0).argmax()]}


def prediction_errors(obj: PushObject, log: Log) -> Array:
    """Rows of the error at the centroid [mm], at the origin [mm] and in yaw [°], with each fifth fitted on the rest."""
    errors = []
    for fold in range(FOLDS):
        fitted = replace(log, episodes=[each for number, each in enumerate(log.episodes) if number % FOLDS != fold])
        found = infer_com(obj, [fitted], shape_prior(obj), PUSHER_RADIUS, lambda *_: None)
        contact = [mean for mean, _ in found.filter.contact_parameters(0).values()]
        unseen = pushes_in(replace(log, episodes=log.episodes[fold::FOLDS]), obj, PUSHER_RADIUS)
        values = np.array([*found.belief.mean, *contact, 0, 0, 0], np.float32)
        guess = Hypotheses(*np.tile(values[:, None, None], (1, len(unseen), 1)))
        predicted = Likelihood(obj, PUSHER_RADIUS).predict(unseen, guess)[..., 0].T / (1, 1, obj.gyration_radius)
        middles = [motion[:, :2] + rotate(TRUTH, motion[:, 2]) for motion in (predicted, unseen.motion)]
        missed = predicted - unseen.motion
        distances = [1000 * np.linalg.norm(each, axis=1) for each in (middles[0] - middles[1], missed[:, :2])]
        errors.append(np.column_stack([*distances, np.degrees(np.abs(missed[:, 2]))]))
    return np.vstack(errors)


def step_times(run: Run, pause: float) -> Array:
    """On one core, replaying the first 16 s of planar trials, in which the rod mostly pushes."""
    case = choose_cases(run.obj)[0]
    trials = standard_trials(run, [case], episodes=24, seed=3)
    (batch,) = run_trials(run, [case], ["vlm"], trials, engine="planar", steps=40, seed=3, device="cpu")
    true_poses = np.array([episode.true_pose for episode in batch.episodes])
    controller, cores, times = Controller(run, case.prior, "filter"), os.sched_getaffinity(0), []
    noise = np.random.default_rng(0).normal(size=true_poses.shape) * (0.0005, 0.0005, 0.005)
    os.sched_setaffinity(0, {min(cores)})
    for poses, rods in zip(true_poses + noise, (episode.rod for episode in batch.episodes), strict=True):
        controller.reset(run.settings.trial_goal)
        for pose, rod in zip(poses, rods, strict=True):
            time.sleep(pause)
            began = time.perf_counter()
            controller.step(pose, rod)
            times.append(time.perf_counter() - began)
    os.sched_setaffinity(0, cores)
    return np.array(times)


@dataclass(frozen=True)
class BenchmarkFilter:
    """It takes about 3 minutes."""

    data: Path = Path(os.environ.get("PHYS2REAL_DATA", Path(__file__).parents[3] / "shared/data"))
    """The real data sets; see docs/development.md."""
    parts: tuple[Literal["pushes", "step"], ...] = ("pushes", "step")
    """What to measure."""
    runs: tuple[str, ...] = ("tblock", "hammer")
    """Whose `Controller.step` to time."""

    def run(self, stdout: TextIO) -> None:
        print_json(stdout, {part: getattr(self, f"_{part}")() for part in self.parts})

    def _pushes(self) -> dict[str, Any]:
        if not (mesh := self.data / "pushes/triangle.stl").is_file():
            raise InputError(f"{self.data} does not hold the real data sets. See docs/development.md.")
        with tempfile.TemporaryDirectory() as folder:
            obj = import_mesh(mesh, Path(folder), "triangle", MASS, keep_frame=True).obj
        logs = [read_log(path, obj.gyration_radius) for path in sorted(mesh.parent.glob("*.csv"))]
        note("Estimating, then predicting.")
        figures, errors = accuracy(obj, logs), {log.path.stem: prediction_errors(obj, log) for log in logs}
        errors["all"], seconds = np.vstack(list(errors.values())), {}
        for repeats in (1, 10, 100):
            # Each copy's yaw differs a little, or it would count once.
            copies = [
                replace(each, pose=each.pose + np.array([0, 0, 1e-5 * n]))
                for n in range(repeats)
                for each in logs[0].episodes
            ]
            began = time.perf_counter()
            infer_com(obj, [replace(logs[0], episodes=copies)], shape_prior(obj), PUSHER_RADIUS, lambda *_: None)
            seconds[50 * repeats] = time.perf_counter() - began
        medians = {name: np.median(each, axis=0).tolist() for name, each in errors.items()}
        return figures | {"prediction_mm_mm_degrees": medians, "seconds_for_pushes": seconds}

    def _step(self) -> dict[str, Any]:
        figures = {}
        for name in self.runs:
            median, late = np.percentile(step_times(Run.open(name), pause=0.02), (50, 99))
            figures[name] = {"median_ms": 1000 * median, "99th_ms": 1000 * late, "of_budget": late / STEP_BUDGET}
        return figures


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(BenchmarkFilter, args=arguments, prog=program))
