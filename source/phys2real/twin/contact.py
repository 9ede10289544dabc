"""The contact parameters that the pushes show, and how well any in the trained range explain them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from scipy.stats import qmc

from phys2real.estimation.filter import Filter
from phys2real.estimation.likelihood import Likelihood
from phys2real.estimation.prior import shape_prior
from phys2real.geometry.arrays import Array
from phys2real.twin.estimate import Estimate
from phys2real.twin.replay import one_step, pushes_over, spans
from phys2real.twin.subject import Subject
from phys2real.twin.track import Track

LEAST_PUSHES = 6
MOST_PUSHES = 150
"""More are thinned evenly: by then the engine's own error is all that is left."""
_GUESSES, _SAMPLES = 512, 2048
_USUAL_LATENCY = 0.02
"""The filter expects poses to be about this late [s]."""


@dataclass(frozen=True)
class Contact:
    com_x: Estimate
    com_y: Estimate
    support_radius: Estimate
    rod_friction: Estimate
    unexplained: float
    """The mean miss of the best parameters in the trained range, as a share of each push's motion."""
    best_trained: Array
    """Those parameters, as `one_step` takes them."""
    first_miss: float
    """When they first miss by more than they do on average."""
    pushes: int

    @property
    def fitted(self) -> Array:
        return np.array([each.mean for each in (self.com_x, self.com_y, self.support_radius, self.rod_friction)])


def nominal(subject: Subject) -> Array:
    """The default twin: uniform density, and the middle of the run's ranges."""
    obj, ranges = subject.obj, subject.settings.randomisation
    com = shapely.Polygon(focus).centroid.coords[0] if (focus := subject.settings.focus.com) else obj.centroid[:2]
    return np.array([*com, obj.gyration_radius * np.mean(ranges.support_scale), np.mean(ranges.rod_friction)])


def trained_coms(subject: Subject) -> shapely.Geometry:
    return shapely.union_all([shapely.Polygon(each) for each in (subject.obj.com_region, subject.settings.focus.com)])


def _trained_guesses(subject: Subject) -> Array:
    ranges, region = subject.settings.randomisation, trained_coms(subject)
    radii = np.multiply(ranges.support_scale, subject.obj.gyration_radius)
    low, high = np.column_stack([np.reshape(region.bounds, (2, 2)), radii, ranges.rod_friction])
    guesses = low + (high - low) * qmc.Sobol(4, seed=0).random(16 * _GUESSES)
    return guesses[shapely.contains_xy(region, *guesses.T[:2])][:_GUESSES]


def measure_contact(tracks: Sequence[Track], subject: Subject, rod_radius: float, noise: float) -> Contact | None:
    """From aligned tracks. None if they hold too few pushes."""
    obj, cuts = subject.obj, [spans(track) for track in tracks]
    if sum(map(len, cuts)) < LEAST_PUSHES:
        return None
    pushes = pushes_over(tracks, cuts, obj, rod_radius)
    chosen = np.flatnonzero(pushes.is_telling)
    if len(chosen) < LEAST_PUSHES:
        return None
    chosen = chosen[np.unique(np.linspace(0, len(chosen) - 1, MOST_PUSHES).astype(int))]
    pushes, times = pushes.rows(chosen), np.concatenate([t.t[c[:, 1]] for t, c in zip(tracks, cuts, strict=True)])

    guesses = _trained_guesses(subject)
    predicted = one_step(pushes, obj, rod_radius, guesses)
    misses = (subject.size_of(predicted - pushes.motion[:, None]) ** 2 - noise**2).clip(min=0) ** 0.5
    sizes = np.maximum(subject.size_of(pushes.motion), np.median(subject.size_of(predicted), axis=1))[:, None]
    misses = np.minimum(misses, sizes)
    best = misses.sum(axis=0).argmin()
    unexplained = misses[:, best].sum() / (sizes + 0.002).sum()

    late = pushes_over([replace(track, t=track.t + _USUAL_LATENCY) for track in tracks], cuts, obj, rod_radius)
    prior = shape_prior(obj)
    estimator = Filter(Likelihood(obj, rod_radius), np.array([prior.mean]), np.full((1, 2), obj.radius), _SAMPLES)
    for row in np.random.default_rng(0).permutation(chosen):
        estimator.update(np.zeros(1, int), late.rows(slice(row, row + 1)))
    found = [*zip(estimator.mean[0], estimator.sigma[0], strict=True), *estimator.contact_parameters(0).values()]
    com_x, com_y, radius, friction = (Estimate(mean=mean, sigma=sigma) for mean, sigma in found)
    first_miss = times[chosen][np.argmax(misses[:, best] >= misses[:, best].mean())]
    return Contact(com_x, com_y, radius, friction, unexplained, guesses[best], first_miss, len(chosen))
