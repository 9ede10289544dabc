"""The contact parameters that the pushes show, and how well any in the trained range explain them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from scipy.stats import qmc

from phys2real.episodes.pushes import Pushes, Segments
from phys2real.estimation.filter import Filter
from phys2real.estimation.likelihood import Likelihood
from phys2real.estimation.prior import shape_prior
from phys2real.geometry.arrays import Array
from phys2real.objects.model import Point, PushObject
from phys2real.twin.estimate import Estimate
from phys2real.twin.replay import ContactParameters, one_step
from phys2real.twin.track import Track
from phys2real.twin.training_setup import TrainingSetup

LEAST_PUSHES = 6
MOST_PUSHES = 150
"""More pushes than this are thinned evenly: by then the engine's own error is all that is left."""
_CANDIDATES = 512
"""So many sets of parameters are tried from the trained range."""
_PARTICLES = 2048
_USUAL_LATENCY = 0.02
"""The filter expects poses to be about this late [s]."""


@dataclass(frozen=True)
class Contact:
    """What the pushes say of the `ContactParameters`."""

    com_x: Estimate
    com_y: Estimate
    support_radius: Estimate
    rod_friction: Estimate
    best_trained: ContactParameters
    """The parameters in the trained range that predict the pushes best."""
    unexplained: float
    """By how much they miss, as a share of the motion."""
    first_miss: float
    """When they first miss by more than they do on average [s]."""
    pushes: int

    @property
    def fitted(self) -> ContactParameters:
        return ContactParameters(self.com_x.mean, self.com_y.mean, self.support_radius.mean, self.rod_friction.mean)


def nominal(setup: TrainingSetup) -> ContactParameters:
    """The default twin: uniform density, or the CoM that the run was focused on; and the middle of its ranges."""
    ranges = setup.settings.randomisation
    focus = setup.settings.focus.com
    x, y = shapely.Polygon(focus).centroid.coords[0] if focus else setup.obj.centroid[:2]
    support_radius = setup.obj.gyration_radius * sum(ranges.support_scale) / 2
    return ContactParameters(x, y, support_radius, sum(ranges.rod_friction) / 2)


def trained_com_regions(setup: TrainingSetup) -> list[Sequence[Point]]:
    """The polygons from which training drew the CoM, in the object's frame."""
    return [region for region in (setup.obj.com_region, setup.settings.focus.com) if region]


def _trained_candidates(setup: TrainingSetup) -> Array:
    """Rows of `ContactParameters` that cover the trained range evenly."""
    ranges = setup.settings.randomisation
    region = shapely.union_all([shapely.Polygon(corners) for corners in trained_com_regions(setup)])
    radii = np.multiply(ranges.support_scale, setup.obj.gyration_radius)
    low, high = np.column_stack([np.reshape(region.bounds, (2, 2)), radii, ranges.rod_friction])
    candidates = low + (high - low) * qmc.Sobol(len(low), seed=0).random(16 * _CANDIDATES)
    com_x, com_y, *_ = candidates.T
    return candidates[shapely.contains_xy(region, com_x, com_y)][:_CANDIDATES]


def _filtered(pushes: Pushes, obj: PushObject, rod_radius: float) -> dict[str, Estimate]:
    """The filter's estimate of each of the `ContactParameters`, from a prior as wide as the object."""
    prior_mean = np.array([shape_prior(obj).mean])
    estimator = Filter(Likelihood(obj, rod_radius), prior_mean, np.full((1, 2), obj.radius), _PARTICLES)
    for row in np.random.default_rng(0).permutation(len(pushes)):
        estimator.update(np.array([0]), pushes.rows(slice(row, row + 1)))
    com_x, com_y = zip(estimator.mean[0], estimator.sigma[0], strict=True)
    found = {"com_x": com_x, "com_y": com_y, **estimator.contact_parameters(0)}
    return {name: Estimate(mean=mean, sigma=sigma) for name, (mean, sigma) in found.items()}


def measure_contact(tracks: Sequence[Track], setup: TrainingSetup, rod_radius: float, noise: float) -> Contact | None:
    """Fit the contact to aligned tracks, whose `noise` is as `Noise.size` gives it. None with too few pushes."""
    by_track = [track.segments() for track in tracks]
    pushes = Pushes.of(Segments.joined(by_track), setup.obj, rod_radius)
    informative = np.flatnonzero(pushes.is_informative)
    if len(informative) < LEAST_PUSHES:
        return None
    chosen = informative[np.unique(np.linspace(0, len(informative) - 1, MOST_PUSHES).astype(int))]
    pushes = pushes.rows(chosen)
    end_times = np.concatenate([track.time_of(part.end_rows) for track, part in zip(tracks, by_track, strict=True)])

    candidates = _trained_candidates(setup)
    predicted = one_step(pushes, setup.obj, rod_radius, candidates)
    errors = setup.displacement(predicted - pushes.motion[:, None])
    beyond_noise = np.sqrt((errors**2 - noise**2).clip(min=0))
    sizes = np.maximum(setup.displacement(pushes.motion), np.median(setup.displacement(predicted), axis=1))
    misses = np.minimum(beyond_noise, sizes[:, None])
    best = misses.sum(axis=0).argmin()
    best_misses = misses[:, best]

    late = Segments.joined(track.segments(_USUAL_LATENCY) for track in tracks)
    return Contact(
        **_filtered(Pushes.of(late, setup.obj, rod_radius).rows(chosen), setup.obj, rod_radius),
        best_trained=ContactParameters(*candidates[best]),
        unexplained=best_misses.sum() / (sizes + 0.002).sum(),
        first_miss=end_times[chosen][np.argmax(best_misses >= best_misses.mean())],
        pushes=len(chosen),
    )
