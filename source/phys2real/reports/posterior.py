"""What `identify` found, drawn on the object's outline."""

import numpy as np
import trimesh
from matplotlib.patches import Ellipse, Patch
from scipy import stats

from phys2real.estimation.belief import Belief
from phys2real.estimation.identification import Identified
from phys2real.objects.model import PushObject
from phys2real.objects.picture import to_png, top_view

_REGIONS = {0.99: "#c6e2f2", 0.9: "#6db4dc", 0.5: "#0072b2"}
_MAX_ARROWS = 150


def posterior_picture(obj: PushObject, mesh: trimesh.Trimesh | None, prior: Belief, found: Identified) -> bytes:
    figure, axes = top_view(obj, mesh, (7.5, 5.5))
    axes.set_title(f"{obj.name}\n{found.belief}", parse_math=False)
    axes.autoscale(False)
    across = 200 * np.sqrt(stats.chi2.ppf(0.9, 2)) * np.array(prior.sigma)
    centre = 100 * prior.mean[0], 100 * prior.mean[1]
    axes.add_patch(Ellipse(centre, *across, fc="none", ec="#d55e00", ls="--", zorder=3, label="prior, 90%"))
    patches = []
    if len(found.contacts):
        points, normals = found.contacts[:: -(-len(found.contacts) // _MAX_ARROWS)].swapaxes(0, 1)
        axes.quiver(*100 * points.T, *normals.T, pivot="tip", color="#555", width=0.003, scale=25, zorder=2)
        patches.append(Patch(color="#555", label=f"{len(found.contacts)} pushes"))
        grid = np.stack(
            np.meshgrid(
                *(
                    np.linspace(mean - 6 * sigma, mean + 6 * sigma, 61)
                    for mean, sigma in zip(found.belief.mean, found.belief.sigma, strict=True)
                )
            ),
            axis=-1,
        )
        density = found.filter.posterior(np.zeros(1, int)).density(0, grid.reshape(-1, 2))
        ranked = np.sort(density)[::-1]
        for share, colour in _REGIONS.items():
            level = ranked[np.searchsorted(ranked.cumsum(), share * ranked.sum())]
            axes.contourf(
                *100 * grid.transpose(2, 0, 1), density.reshape(61, 61), [level, np.inf], colors=[colour], zorder=2.5
            )
            patches.append(Patch(color=colour, label=f"CoM, {share:.0%}"))
    figure.legend(handles=axes.get_legend_handles_labels()[0] + patches, loc="outside right center", frameon=False)
    return to_png(figure)
