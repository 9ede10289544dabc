"""`fit`: fitting a digital twin to push logs, and cross-validating it.

The twin is fitted to all the episodes. It is then fitted three more times, each without a third of them, to compare its
one-step predictions of unseen pushes with those of the nominal simulator. The logs should be five or more trials of one
object, loaded in one way, in one state of the cell.

A twin can model latency, lag, noise, a calibration offset, contact parameters and a cable. It cannot model a tracker
that loses the object, clocks that disagree or a wrong outline, and `fit` warns of those. Its residual model holds only
for that table, object and cable. Training one takes 30 pushes, so cross-validating it takes about 45.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from phys2real.core.episode import Episode
from phys2real.core.errors import InputError
from phys2real.estimation.pushes import Pushes, PushSegments
from phys2real.estimation.system_id.alignment import Alignment, expected_alignment
from phys2real.estimation.system_id.analysis import MIXED_WARNING, Analysis, analyse
from phys2real.estimation.system_id.attempts import Attempt
from phys2real.estimation.system_id.contact import CONTACT_QUANTITIES, PULL_TOLERANCE, nominal_model
from phys2real.estimation.system_id.measurement import VAGUE, Estimate
from phys2real.estimation.system_id.replay import ReplayModel, learn_correction
from phys2real.estimation.system_id.tracking import PoseTrack, track_episode
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.estimation.system_id.twin import MAX_FAILURES, CorrectionTest, CrossValidation, PredictionErrors, Twin
from phys2real.estimation.system_id.weight import weight_from
from phys2real.estimation.weighing import Weighing, weigh
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import OFFSET_PARTS, without_offset
from phys2real.geometry.poses import motion_between
from phys2real.objects.model import outline_digest
from phys2real.task.twin import Situation

FOLDS = 3
CORRECTED_SHARE = 0.8
"""A residual model is kept if it leaves at most this share of the error on unseen episodes, with p < 0.01."""
_MOST_TRAINING_PUSHES = 2000
_FEW_PUSHES = 40
_LITTLE_TURNING = 0.97
"""Yaws that spread over about 50° have a mean unit vector of this length."""


def _folds_of(episode: Episode) -> Iterator[Episode]:
    for rows in np.array_split(np.arange(len(episode.t)), min(FOLDS, len(episode.t))):
        yield Episode(episode.t[rows], episode.pose[rows], episode.rod[rows])


def _pushes(tracks: Iterable[PoseTrack], physics: ReplayModel) -> Pushes:
    return Pushes.of(PushSegments.joined(track.segments() for track in tracks), physics.obj, physics.pusher_radius)


def _prediction_errors(tracks: Sequence[PoseTrack], alignment: Alignment, physics: ReplayModel) -> Array:
    """The predicted motion minus the logged one (pushes, 3). The pushes are the same under every alignment."""
    pushes = _pushes(map(alignment.applied, tracks), physics)
    return physics.one_step(pushes)[:, 0] - pushes.motion


def _corrected(analysis: Analysis) -> ReplayModel | None:
    """The fitted physics with a residual model that is trained on the analysed pushes. None if they are too few."""
    if analysis.contact is None:
        return None
    physics = analysis.contact.beside_pull.physics
    pushes = _pushes(analysis.tracker.tracks, physics)
    informative = np.flatnonzero(pushes.is_informative)
    correction = learn_correction(physics, pushes.rows(informative[:: 1 + len(informative) // _MOST_TRAINING_PUSHES]))
    return physics._replace(correction=correction) if correction else None


def _summary(errors: Array) -> PredictionErrors:
    position = np.linalg.norm(errors[:, :2], axis=1)
    yaw = np.abs(errors[:, 2])
    return PredictionErrors(
        position_median=np.median(position),
        position_mean=position.mean(),
        yaw_median=np.median(yaw),
        yaw_mean=yaw.mean(),
    )


def cross_validate(
    episodes: Sequence[Episode], setup: TrainingSetup, on_fold: Callable[[], None]
) -> CrossValidation | None:
    """Compare the nominal simulator with fitted twins on held-out episodes. A single episode is cut in three.

    Args:
        episodes: The logged episodes.
        setup: The run, which gives the nominal simulator.
        on_fold: Called after each fold.

    Returns:
        The errors of both, or None if no held-out push moved the object.
    """
    if len(episodes) == 1:
        episodes = list(_folds_of(episodes[0]))
    folds = min(FOLDS, len(episodes))
    if folds < 2:
        return None
    default_errors = []
    fitted_errors = []
    corrected_errors = []
    was_trained = False
    for fold in range(folds):
        # The targets are left out, as the servo has no part in predicting a push.
        seen = [replace(episode, target=None) for index, episode in enumerate(episodes) if index % folds != fold]
        analysis = analyse(seen, setup)
        alignment = analysis.tracker.alignment or expected_alignment(setup)
        default = nominal_model(setup, setup.pusher_radius)
        fitted = (
            analysis.contact.fitted.physics
            if analysis.contact
            else nominal_model(setup, alignment.apparent_radius(setup))
        )

        # Test pushes are chosen by their logged motion alone, so that the choice favours neither model.
        unseen = [track_episode(episode, setup)[0] for episode in episodes[fold::folds]]
        _, starts, ends = PushSegments.joined(track.segments() for track in unseen).poses.swapaxes(0, 1)
        moved = setup.displacement(motion_between(starts, ends)) > 0.002 + 2 * analysis.tracker.noise_size
        default_errors.append(_prediction_errors(unseen, expected_alignment(setup), default)[moved])
        fitted_errors.append(_prediction_errors(unseen, alignment, fitted)[moved])
        corrected = _corrected(analysis)
        was_trained |= corrected is not None
        corrected_errors.append(_prediction_errors(unseen, alignment, corrected or fitted)[moved])
        on_fold()

    before = np.concatenate(default_errors)
    if len(before) == 0:
        return None
    fitted_misses, corrected_misses = map(np.concatenate, (fitted_errors, corrected_errors))
    sizes = setup.displacement(fitted_misses), setup.displacement(corrected_misses)
    share = float(sizes[1].mean() / (sizes[0].mean() + 1e-9))
    is_kept = share <= CORRECTED_SHARE and stats.wilcoxon(*sizes, alternative="greater").pvalue < 0.01
    after = corrected_misses if is_kept else fitted_misses
    return CrossValidation(
        pushes=len(before),
        before=_summary(before),
        after=_summary(after),
        better=np.sum(setup.displacement(after) < setup.displacement(before)),
        correction=CorrectionTest(error_share=share, is_kept=is_kept) if was_trained else None,
    )


def _failures(attempts: Sequence[Attempt], analysis: Analysis, setup: TrainingSetup) -> Iterator[Situation]:
    """The start, goal and pusher position of each failed attempt, for training to revisit."""
    with_episodes = (attempt for attempt in attempts if attempt.episode)
    for attempt, track in zip(with_episodes, analysis.tracker.tracks, strict=True):
        if attempt.success is False and attempt.goal and len(track.t):
            goal = without_offset(attempt.goal, setup.settings.twin.correction)
            yield Situation(start=track.pose[0].tolist(), goal=goal.tolist(), rod=track.rod.points[0].tolist())


def _warnings(analysis: Analysis, setup: TrainingSetup) -> Iterator[str]:
    """Warnings about what a twin cannot model, and about what makes this one unreliable."""
    tracker = analysis.tracker
    contact = analysis.contact
    if tracker.is_mixed:
        yield MIXED_WARNING
    if contact and contact.pushes < _FEW_PUSHES:
        yield f"With only {contact.pushes} pushes, the contact parameters may be several sigmas off. Add trials."
    if faults := sum(map(len, tracker.faults)):
        yield (
            f"The tracker lost or misplaced the object {faults} time(s). A twin cannot model that: "
            "see `phys2real diagnose`."
        )

    alignment = tracker.alignment
    if alignment is None:
        return
    latency = alignment["latency"]
    if latency.mean < -0.02 - 2 * latency.sigma or alignment["drift"].mean:
        yield "The tracker's clock and the arm's disagree, so the latency is not the true one. Use one clock."
    pose_latency = latency.mean if latency.sigma < VAGUE else 0.0
    command_latency = analysis.servo.latency.mean if analysis.servo else 0.0
    if max(pose_latency, command_latency) > setup.settings.period:
        yield f"Training models latencies up to one period, {setup.settings.period:g} s. Add a lower --rate to `train`."
    *shifts, _ = alignment.offset
    yaws = np.concatenate([track.pose[:, 2] for track in tracker.tracks])
    if any(shifts) and abs(np.exp(1j * yaws).mean()) > _LITTLE_TURNING:
        yield (
            "The object turned too little to tell a moved tracker from a moved marker, so the offset may hold only "
            "at this yaw. Add trials that start at other yaws."
        )
    if abs(alignment["dilation"].mean) > 0.002 + setup.out_of_round:
        yield (
            f"The pusher's radius seems to be {1000 * tracker.apparent_radius:.1f} mm, and was taken so. If it is "
            f"{1000 * setup.pusher_radius:g} mm, the object's outline is wrong, which a twin cannot model."
        )


def _quantities(analysis: Analysis) -> dict[str, Estimate]:
    """Those of the twin's quantities for the tracker and the arm that were measured, by name."""
    measured: dict[str, Estimate] = {}
    if alignment := analysis.tracker.alignment:
        measured |= {name: alignment[name] for name in OFFSET_PARTS}
        if alignment["latency"].sigma < VAGUE:
            measured["pose_latency"] = alignment["latency"]
    if noise := analysis.tracker.noise:
        measured |= {"position_noise": noise.position, "yaw_noise": noise.yaw}
    servo = analysis.servo
    if servo and servo.response.sigma < VAGUE:
        measured |= {"command_latency": servo.latency, "tracking_lag": servo.lag}
    return measured


def _mechanics(analysis: Analysis, prediction: CrossValidation | None) -> dict[str, object]:
    """The twin's fields for the contact, with a residual model if cross-validation kept one."""
    contact = analysis.contact
    if contact is None:
        return {}
    corrected = _corrected(analysis) if prediction and prediction.correction and prediction.correction.is_kept else None
    fitted = contact.beside_pull if corrected else contact.fitted
    return {
        **{name: getattr(fitted, name) for name in CONTACT_QUANTITIES},
        "feet": fitted.physics.mechanics.feet[0].round(5).tolist(),
        "learned_correction": corrected.correction if corrected else None,
    }


def _weighing(analysis: Analysis, setup: TrainingSetup) -> Weighing | None:
    if analysis.contact is None:
        return None
    latency = (analysis.tracker.alignment or expected_alignment(setup))["latency"].mean
    episodes = [track.episode for track in analysis.tracker.tracks]
    fitted = analysis.contact.fitted.physics
    return weigh(episodes, fitted.obj, fitted.pusher_radius, fitted.mechanics, latency)


def fit(
    attempts: Sequence[Attempt], setup: TrainingSetup, show: Callable[[int, int], None], mass: float | None = None
) -> tuple[Twin, list[str]]:
    """Fit a digital twin to all the attempts.

    Args:
        attempts: The attempts. At least one must have an episode.
        setup: The run whose simulator is fitted.
        show: Called with the number of fits that are done, and their total.
        mass: The object's mass [kg], if it is known. With a logged force, it gives the table's friction.

    Returns:
        The twin, and warnings for the user.
    """
    fits_done = itertools.count(1)

    def on_fit() -> None:
        show(next(fits_done), FOLDS + 1)

    episodes = [attempt.episode for attempt in attempts if attempt.episode]
    analysis = analyse(episodes, setup)
    on_fit()
    if analysis.tracker.alignment is None and analysis.contact is None:
        raise InputError("These logs hold too little pushing to fit a twin. Record a whole trial, or give more logs.")
    prediction = cross_validate(episodes, setup, on_fit)
    weight = weight_from(_weighing(analysis, setup), episodes, mass)
    twin = Twin(
        object=setup.obj.name,
        outline=outline_digest(setup.obj),
        logs=tuple(dict.fromkeys(attempt.log.name for attempt in attempts)),
        pusher_radius=setup.pusher_radius,
        failures=tuple(_failures(attempts, analysis, setup))[:MAX_FAILURES],
        prediction=prediction,
        mass=mass,
        mass_times_friction=weight.mass_times_friction,
        table_friction=weight.table_friction,
        **_quantities(analysis),
        **_mechanics(analysis, prediction),
    )
    warnings = [*_warnings(analysis, setup), *weight.warnings]
    pull = analysis.contact.pull if analysis.contact else None
    if pull and pull.mean > PULL_TOLERANCE + 2 * pull.sigma and twin.learned_correction is None:
        warnings.append(
            f"Something pulls the object with {pull.mean:.0%} of its sliding friction, which the twin lacks. It "
            "may also look like an offset. Remove the cable, or fit more trials so that a correction can be learned."
        )
    if twin.predicts_worse:
        warnings.append(
            "The twin predicts unseen pushes worse than before. Fit more trials, all of one state of the cell."
        )
    return twin, warnings
