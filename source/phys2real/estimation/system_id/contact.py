"""Identifying the contact from aligned tracks: the centre of mass (CoM), the support, friction and any steady pull.

The filter runs twice: on the usual push model, and on one with a constant external force, such as a cable or a slope
exerts. Separately, a Sobol sample of the run's domain randomisation is replayed, to see how much of the logged motion
no trained parameters explain.

A sticky pusher shows only in oblique pushes, and a pull only if the object is pushed in several directions. The sigmas
leave out any error of the alignment.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from scipy.stats import qmc

from phys2real.core.belief import Belief
from phys2real.estimation.filter import ComFilter, filter_pushes
from phys2real.estimation.gaussian_sum import GaussianSum
from phys2real.estimation.prior import shape_prior
from phys2real.estimation.push_model import UNKNOWNS, LowCreepModel, PushModel
from phys2real.estimation.pushes import Pushes, PushSegments
from phys2real.estimation.system_id.measurement import Estimate
from phys2real.estimation.system_id.replay import ReplayModel
from phys2real.estimation.system_id.tracking import PoseTrack
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import cross, dot, length, polar, rotate
from phys2real.objects.feet import ELLIPSOID, Mechanics

PULL_SIGMA = 0.15
"""The prior's standard deviation for each part of the pull, and of its torque over the radius of gyration."""
_PULL = slice(UNKNOWNS, None)


class ExternalForceModel(PushModel):
    """A `PushModel` in which something also pulls the object steadily.

    It has four more unknowns: the pull F along the base frame's x and y, as a share of the sliding friction, and its
    torque T about the centre of friction at yaws of 0° and 90°. While a sticking pusher moves the object by s, they add
    this rotation about the contact:

        s (r x F + T) / (c² + r²)

    Here r leads from the contact to the centre of friction, and c is the support radius.
    """

    unknowns = UNKNOWNS + 4

    def predict(self, pushes: Pushes, vectors: Array, stances: Array, start_errors: Array) -> Array:
        """Predict each push as `PushModel.predict` does, and add the rotation that the pull causes.

        Args:
            pushes: The n pushes.
            vectors: (k, unknowns): the state vectors, which end with the pull and its torque.
            stances: (k, FEET, 2): the stance that each one's feet are relative to [m].
            start_errors: (k, 3): the object's true pose at the start, relative to its tracked pose [m].
        """
        seen = super().predict(pushes, vectors, stances, start_errors).reshape(len(pushes), -1, 2, 3)
        mechanics = self.parameters(vectors, stances).mechanics
        size = self.obj.gyration_radius
        pull, torques = np.split(PULL_SIGMA * vectors[:, _PULL], 2, axis=1)
        yaw = pushes.start[:, 2:]
        lever = mechanics.com - pushes.contact[:, None]
        torque = cross(lever, rotate(pull, -yaw)) + size * dot(polar(1.0, yaw), torques)
        turn_per_metre = torque / (mechanics.support_radius**2 + dot(lever, lever))

        turn = seen[..., 2] / size
        shift = seen[..., :2] + rotate(mechanics.com[:, None], turn) - mechanics.com[:, None]
        extra_turn = turn_per_metre[..., None] * np.hypot(length(shift), mechanics.support_radius[:, None] * turn)
        x, y = pushes.contact.T
        about_contact = np.column_stack([y, -x, np.full_like(x, size)])[:, None, None]
        return (seen + extra_turn[..., None] * about_contact).reshape(len(pushes), -1, 6)


def pull_in(bank: GaussianSum) -> tuple[float, float]:
    """The magnitude of the pull with its torque, and its sigma, from a filter over an `ExternalForceModel`."""
    means = PULL_SIGMA * bank.components.mean[:, _PULL]
    mean = bank.weights @ means
    between = (means - mean)[:, None] * (means - mean)[..., None]
    covariance = np.tensordot(bank.weights, PULL_SIGMA**2 * bank.components.covariance[:, _PULL, _PULL] + between, 1)
    size = float(np.linalg.norm(mean))
    return size, size / float(np.sqrt(mean @ np.linalg.solve(covariance, mean)) + 1e-9)


LEAST_CONTACT_PUSHES = 6
MOST_PUSHES = 150
"""More pushes than this are thinned evenly. By then, only the engine's model error is left."""
PULL_TOLERANCE = 0.07
"""The engine's model error can look like a pull of up to this share of the sliding friction."""
_CANDIDATES = 512
"""The number of parameter sets that are sampled from the trained ranges."""
_USUAL_LATENCY = 0.02
"""The filter expects poses to be about this late [s]."""


@dataclass(frozen=True)
class ContactParameters:
    """One filter's estimate of the contact. Lengths are in metres, in the object's frame."""

    com_x: Estimate
    com_y: Estimate
    support_radius: Estimate
    rod_friction: Estimate
    rod_creep: Estimate
    physics: ReplayModel
    """The likeliest parameters, with the feet, ready for replay."""

    @classmethod
    def of(cls, found: ComFilter) -> "ContactParameters":
        model = found.bank.model
        com_x, com_y = zip(found.belief.mean, found.belief.sigma, strict=True)
        values = {"com_x": com_x, "com_y": com_y, **found.contact_parameters()}
        estimates = {name: Estimate(mean=mean, sigma=sigma) for name, (mean, sigma) in values.items()}
        return cls(**estimates, physics=ReplayModel(model.obj, model.pusher_radius, found.likeliest().mechanics))


CONTACT_QUANTITIES = ("com_x", "com_y", "support_radius", "rod_friction", "rod_creep")


@dataclass(frozen=True)
class ContactFit:
    """Everything that the pushes show about the mechanics."""

    fitted: ContactParameters
    pull: Estimate
    """A steady pull on the object, as a share of its sliding friction."""
    beside_pull: ContactParameters
    """The parameters that were fitted together with `pull`. A residual model is learned on top of these."""
    best_trained: ReplayModel
    """The parameters within the trained ranges that predict the pushes best."""
    unexplained: float
    """The error of `best_trained` beyond the tracker's noise, as a share of the motion."""
    first_miss: float
    """The time of the first push on which `best_trained` has more than its mean error [s]."""
    filtered_pushes: Pushes
    """The pushes, in the order in which the filters got them."""

    @property
    def pushes(self) -> int:
        return len(self.filtered_pushes)

    @cached_property
    def firm_rod_friction(self) -> float:
        """The median of the pusher's friction under `LowCreepModel`."""
        obj, pusher_radius, *_ = self.fitted.physics
        found = filter_pushes(LowCreepModel(obj, pusher_radius), shape_prior(obj), self.filtered_pushes)
        return float(np.median(found.draws(512).rod_friction))


def _as_trained(setup: TrainingSetup, pusher_radius: float, rows: Array) -> ReplayModel:
    """The run's own physics, for each of the rows (k, 5) of `CONTACT_QUANTITIES`."""
    focus = setup.settings.twin.focus
    feet = np.tile(focus.feet or ELLIPSOID, (len(rows), 1, 1))
    _, _, support_radius, rod_friction, rod_creep = rows.T
    mechanics = Mechanics(rows[:, :2], support_radius, feet, rod_friction, rod_creep)
    return ReplayModel(setup.obj, pusher_radius, mechanics, focus.learned_correction)


def nominal_model(setup: TrainingSetup, pusher_radius: float) -> ReplayModel:
    """The simulator before any fitting: the middle of each trained range, and the CoM at the centroid.

    A run that was trained in a twin has that twin's CoM instead.
    """
    focus = setup.settings.twin.focus.com
    com = shapely.Polygon(focus).centroid.coords[0] if focus else setup.obj.centroid[:2]
    return _as_trained(setup, pusher_radius, np.array([[*com, *_trained_ranges(setup).mean(axis=1)]]))


def _trained_ranges(setup: TrainingSetup) -> Array:
    """The trained bounds (3, 2) of the support radius, the pusher's friction and its creep."""
    ranges = setup.settings.randomisation
    return np.array(
        [np.multiply(ranges.support_scale, setup.obj.gyration_radius), ranges.rod_friction, ranges.rod_creep]
    )


def trained_com_regions(setup: TrainingSetup) -> list[Sequence[Point]]:
    """The polygons from which training drew the CoM, in the object's frame."""
    return [region for region in (setup.obj.com_region, setup.settings.twin.focus.com) if region]


def _trained_candidates(setup: TrainingSetup) -> Array:
    """Rows of the `CONTACT_QUANTITIES` that cover the trained range evenly."""
    region = shapely.union_all([shapely.Polygon(corners) for corners in trained_com_regions(setup)])
    low, high = np.hstack([np.reshape(region.bounds, (2, 2)), _trained_ranges(setup).T])
    candidates = low + (high - low) * qmc.Sobol(len(low), seed=0).random(16 * _CANDIDATES)
    com_x, com_y, *_ = candidates.T
    return candidates[shapely.contains_xy(region, com_x, com_y)][:_CANDIDATES]


def measure_contact(
    tracks: Sequence[PoseTrack], setup: TrainingSetup, pusher_radius: float, noise: float
) -> ContactFit | None:
    """Identify the contact from the informative pushes of some tracks.

    Args:
        tracks: Aligned tracks.
        setup: The object and the trained ranges.
        pusher_radius: The pusher's apparent radius [m].
        noise: The tracker's noise, as `TrackerNoise.size` gives it [m].

    Returns:
        The fit, or None with fewer than `LEAST_CONTACT_PUSHES` pushes.
    """
    by_track = [track.segments() for track in tracks]
    pushes = Pushes.of(PushSegments.joined(by_track), setup.obj, pusher_radius)
    informative = np.flatnonzero(pushes.is_informative)
    if len(informative) < LEAST_CONTACT_PUSHES:
        return None
    chosen = informative[np.unique(np.linspace(0, len(informative) - 1, MOST_PUSHES).astype(int))]
    pushes = pushes.rows(chosen)
    end_times = np.concatenate([track.time_of(part.end_rows) for track, part in zip(tracks, by_track, strict=True)])

    candidates = _trained_candidates(setup)
    predicted = _as_trained(setup, pusher_radius, candidates).one_step(pushes)
    errors = setup.displacement(predicted - pushes.motion[:, None])
    beyond_noise = np.sqrt((errors**2 - noise**2).clip(min=0))
    sizes = np.maximum(setup.displacement(pushes.motion), np.median(setup.displacement(predicted), axis=1))
    misses = np.minimum(beyond_noise, sizes[:, None])
    best = misses.sum(axis=0).argmin()
    best_misses = misses[:, best]

    late = PushSegments.joined(track.segments(_USUAL_LATENCY) for track in tracks)
    shuffled = Pushes.of(late, setup.obj, pusher_radius).rows(np.random.default_rng(0).permutation(chosen))
    as_wide_as_the_object = Belief(shape_prior(setup.obj).mean, (setup.obj.radius,) * 2)
    found = filter_pushes(PushModel(setup.obj, pusher_radius), as_wide_as_the_object, shuffled)
    pulled = filter_pushes(ExternalForceModel(setup.obj, pusher_radius), as_wide_as_the_object, shuffled)
    pull, pull_sigma = pull_in(pulled.bank)
    return ContactFit(
        fitted=ContactParameters.of(found),
        pull=Estimate(mean=pull, sigma=pull_sigma),
        beside_pull=ContactParameters.of(pulled),
        best_trained=_as_trained(setup, pusher_radius, candidates[[best]]),
        unexplained=best_misses.sum() / (sizes + 0.002).sum(),
        first_miss=end_times[chosen][np.argmax(best_misses >= best_misses.mean())],
        filtered_pushes=shuffled,
    )
