"""The picture of `identify`: the posterior of the centre of mass, drawn on the object."""

import math

import numpy as np
import trimesh
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Ellipse, Patch
from scipy import stats

from phys2real.core.belief import Belief
from phys2real.core.reports import to_png
from phys2real.core.top_view import object_from_above
from phys2real.estimation.identification import ComInference
from phys2real.estimation.push_map import COLOURS, MEANINGS, push_map
from phys2real.objects.model import PushObject

_REGIONS = {0.99: "#c6e2f2", 0.9: "#6db4dc", 0.5: "#0072b2"}
"""The colour of the smallest region that holds each share of the posterior."""
_MAX_ARROWS = 150
_GRID_POINTS = 61
_CM = 100


def _draw_prior(axes: Axes, prior: Belief) -> None:
    width, height = 2 * _CM * np.sqrt(stats.chi2.ppf(0.9, 2)) * np.array(prior.sigma)
    centre = _CM * prior.mean[0], _CM * prior.mean[1]
    axes.add_patch(Ellipse(centre, width, height, fc="none", ec="#d55e00", ls="--", zorder=3, label="prior, 90%"))


def _draw_pushes(axes: Axes, found: ComInference) -> Patch:
    every = math.ceil(found.pushes / _MAX_ARROWS)
    points = _CM * found.contacts[::every]
    axes.quiver(*points.T, *found.normals[::every].T, pivot="tip", color="#555", width=0.003, scale=25, zorder=2)
    return Patch(color="#555", label=f"{found.pushes} pushes")


def _draw_posterior(axes: Axes, found: ComInference) -> list[Patch]:
    mean = np.array(found.belief.mean)
    reach = 6 * np.array(found.belief.sigma)
    x, y = np.meshgrid(*np.linspace(mean - reach, mean + reach, _GRID_POINTS).T)
    density = found.filter.posterior().density(np.column_stack([x.ravel(), y.ravel()]))
    descending = np.sort(density)[::-1]
    for share, colour in _REGIONS.items():
        level = descending[np.searchsorted(descending.cumsum(), share * descending.sum())]
        axes.contourf(_CM * x, _CM * y, density.reshape(x.shape), [level, np.inf], colors=[colour], zorder=2.5)
    return [Patch(color=colour, label=f"CoM, {share:.0%}") for share, colour in _REGIONS.items()]


def _draw_push_map(axes: Axes, obj: PushObject, belief: Belief) -> list[Patch]:
    segments, effects = push_map(obj, belief)
    axes.add_collection(
        LineCollection(list(_CM * segments), colors=[COLOURS[each] for each in effects], lw=5, zorder=1.6)
    )
    return [Patch(color=COLOURS[effect], label=meaning) for effect, meaning in MEANINGS.items() if effect in effects]


def posterior_picture(obj: PushObject, mesh: trimesh.Trimesh | None, prior: Belief, found: ComInference) -> bytes:
    """A PNG of the object from above, with the prior, the pushes, the posterior and the push map.

    Args:
        obj: The object.
        mesh: Its mesh, which is drawn shaded; or None to draw only its outline.
        prior: The prior on the centre of mass.
        found: What the filter inferred from the pushes.
    """
    figure, axes = object_from_above(obj, mesh, (7.5, 5.5))
    axes.set_title(f"{obj.name}\n{found.belief}", parse_math=False)
    axes.autoscale(False)
    _draw_prior(axes, prior)
    handles, _ = axes.get_legend_handles_labels()
    if found.pushes:
        handles += [_draw_pushes(axes, found), *_draw_posterior(axes, found)]
    handles += _draw_push_map(axes, obj, found.belief)
    figure.legend(handles=handles, loc="outside right center", frameon=False)
    return to_png(figure)
