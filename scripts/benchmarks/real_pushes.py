"""Measure the filter and `fit` on 250 real pushes of a triangle (Zhou, Paolini, Bagnell and Mason, ICRA 2016).

There is one log for each of five supports. The filter starts from eight priors that are 4 cm off. Its one constant that
is fitted to real pushes, `ComFilter.rough_bias`, is chosen for each log on the other four.
"""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from benchmarks.tables_of_results import Rows
from phys2real import Belief
from phys2real.core.logs.reading import Log, read_log
from phys2real.core.terminal import note
from phys2real.estimation.filter import ComFilter
from phys2real.estimation.identification import infer_com, pushes_in
from phys2real.estimation.prior import shape_prior
from phys2real.estimation.system_id.fitting import fit
from phys2real.estimation.system_id.replay import ReplayModel
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.evaluation.logged_trials import open_setup, read_attempts
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import length, rotate, to_base_frame
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.model import PushObject

TRUE_COM = np.array([0.05, 0.05])
"""The triangle's centre of mass (CoM) in its own frame [m]."""
MASS = 1.518
"""The triangle's mass [kg]."""
PUSHER_RADIUS = 0.001
"""The radius of the tip that pushed it [m]."""
PRIORS = [Belief(mean, (0.03, 0.03)) for mean in TRUE_COM + rotate(np.array([0.04, 0.0]), np.arange(8) * np.pi / 4)]
BIASES = np.arange(0.0, 1.55, 0.1)
"""The values of `rough_bias` that are tried."""
FOLDS = 5
HEADINGS = [
    "Support",
    "Median CoM error",
    "Sigma",
    "Priors that end within 2 sigma",
    "Held-out pushes: median error",
    "Pushes that the twin predicts better than the default",
]


class LogScores(NamedTuple):
    """What is measured on some logs. Lengths are in metres."""

    com_errors: Array
    """(beliefs, 2): the error of the final belief, from each prior."""
    sigmas: Array
    """(beliefs, 2): the standard deviations of those beliefs."""
    prediction_errors: Array
    """(pushes, 2): the error of each held-out push's prediction, at the centroid [m] and in yaw [rad]."""
    twin_counts: Array
    """(logs, 2): how many held-out pushes the twin of `fit` predicts better than the default one, and of how many."""

    def cells(self) -> list[str]:
        is_covered = (np.abs(self.com_errors) < 2 * self.sigmas).all(axis=1)
        position, yaw = np.median(self.prediction_errors, axis=0)
        better, pushes = self.twin_counts.sum(axis=0)
        return [
            f"{1000 * np.median(length(self.com_errors)):.1f} mm",
            f"{1000 * self.sigmas.mean():.1f} mm",
            f"{is_covered.sum()} of {len(is_covered)}",
            f"{1000 * position:.1f} mm, {np.degrees(yaw):.1f}°",
            f"{better} of {pushes}",
        ]


def _filtered(obj: PushObject, log: Log) -> ComFilter:
    return infer_com(obj, [log], shape_prior(obj), PUSHER_RADIUS, lambda *_: None).filter


def _final_beliefs(obj: PushObject, log: Log) -> tuple[Array, Array]:
    """Filter a whole log. Returns the CoM's errors and sigmas, each (biases, priors, 2) [m]."""
    estimator = _filtered(obj, log)
    beliefs = []
    for bias, prior in itertools.product(BIASES, PRIORS):
        estimator.rough_bias = bias
        estimator.prior = prior
        estimator.read()
        beliefs.append((estimator.belief.mean, estimator.belief.sigma))
    means, sigmas = np.reshape(beliefs, (len(BIASES), -1, 2, 2)).transpose(2, 0, 1, 3)
    return means - TRUE_COM, sigmas


def _prediction_errors(obj: PushObject, log: Log) -> Array:
    """Predict each fold of a log with the parameters that the filter finds on the other folds."""
    errors = []
    for fold in range(FOLDS):
        others = [episode for number, episode in enumerate(log.episodes) if number % FOLDS != fold]
        mechanics = _filtered(obj, replace(log, episodes=others)).likeliest().mechanics
        held_out = pushes_in(replace(log, episodes=log.episodes[fold::FOLDS]), obj, PUSHER_RADIUS)
        predicted = ReplayModel(obj, PUSHER_RADIUS, mechanics).one_step(held_out)[:, 0]
        at_centroid = length(to_base_frame(TRUE_COM, predicted) - to_base_frame(TRUE_COM, held_out.motion))
        errors.append(np.column_stack([at_centroid, np.abs(predicted - held_out.motion)[:, 2]]))
    return np.vstack(errors)


def _twin_counts(setup: TrainingSetup, log: Log) -> Array:
    attempts, _ = read_attempts([log.path], setup)
    twin, _ = fit(attempts, setup, lambda *_: None)
    assert twin.prediction is not None
    return np.array([[twin.prediction.better, twin.prediction.pushes]])


def real_pushes_table(data: Path, work: Path) -> Rows:
    """A row for each log in `data`/pushes, and one for all of them. The triangle is imported into `work`."""
    folder = work / "triangle"
    folder.mkdir(exist_ok=True)
    obj = import_mesh(data / "pushes/triangle.stl", folder, "triangle", MASS, keep_frame=True).obj
    setup = open_setup(str(folder), PUSHER_RADIUS)
    logs = [read_log(path, obj.gyration_radius) for path in sorted((data / "pushes").glob("*.csv"))]

    note("Real pushes: estimating the centre of mass.")
    errors, sigmas = np.array([_final_beliefs(obj, log) for log in logs]).swapaxes(0, 1)
    log_densities = stats.norm.logpdf(errors, scale=sigmas).mean(axis=(2, 3))
    scores = {}
    for number, log in enumerate(logs):
        best = np.delete(log_densities, number, axis=0).sum(axis=0).argmax()
        note(f"Real pushes: predicting {log.path.name}. The other logs give it a bias of {BIASES[best]:.1f}.")
        scores[f"`{log.path.stem}`"] = LogScores(
            errors[number, best], sigmas[number, best], _prediction_errors(obj, log), _twin_counts(setup, log)
        )
    scores["all"] = LogScores(*map(np.concatenate, zip(*scores.values(), strict=True)))
    return [HEADINGS, *([name, *found.cells()] for name, found in scores.items())]
