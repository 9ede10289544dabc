"""The fourth stage: fitting a Gaussian splat to the masked photos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import gsplat
import numpy as np
import torch
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation
from torch import Tensor

from phys2real.objects.scan.hull import Caster
from phys2real.objects.scan.splat import HARMONICS, MEAN_HARMONIC, Splat, render
from phys2real.objects.scan.stages import Show
from phys2real.objects.scan.view import Mask, View, box_around

_RATES = {"means": 1.2e-3, "scales": 8e-3, "quats": 3e-3, "opacities": 4e-2, "sh0": 1e-2, "shN": 1e-3}
"""Adam's, with the object's longest side as the unit of length. That of the means falls to a thirtieth."""
_THICKNESS_COST, _DEPTH_SPREAD_COST = 1.0, 1.0
_EXPOSURE_FORGIVEN = 0.9
"""Not all of it, so that the splat keeps the photos' mean brightness."""
_COARSE_SHARE = 0.4
"""This share of the steps is at half size: it is cheaper, and pulls Gaussians from farther away."""


@dataclass(frozen=True)
class Budget:
    steps: int
    edge: int
    """The photos are reduced until the object is at most this long [px]."""
    gaussians: int
    """The splat starts with a quarter of these, and stops growing when it has them all."""


@dataclass(frozen=True)
class Target:
    view: View
    colour: Tensor
    """(3, height, width), of bytes."""
    mask: Tensor
    """(height, width), of bytes."""


def close_up(view: View, mask: Mask, edge: float = math.inf, device: str = "cpu") -> Target:
    """The part of a photo around the object."""
    box = box_around(mask, 0.06)
    width, height = np.subtract(box[2:], box[:2]).tolist()
    shrink = min(1.0, 1.12 * edge / max(width, height))
    size = max(1, round(shrink * width)), max(1, round(shrink * height))
    pictures = (view.picture(), Image.fromarray(mask).convert("L"))
    colour, cover = (torch.tensor(np.asarray(each.resize(size, Image.Resampling.HAMMING, box))) for each in pictures)
    return Target(view.cropped(box, size), colour.permute(2, 0, 1).contiguous().to(device), cover.to(device))


def _seed(hull: trimesh.Trimesh, targets: Sequence[Target], count: int, seed: int) -> Splat:
    """Discs on the part of the hull that is seen, in the mean colour that it is seen in."""
    points, faces = trimesh.sample.sample_surface(hull, count, seed=seed)[:2]
    caster, colours, sightings = Caster(hull), np.zeros((count, 3)), np.zeros(count)
    for target in targets:
        seen = caster.shows(target.view, points, 0.005)
        columns, rows = target.view.project(points[seen])[0].astype(int).T
        colours[seen] += target.colour.cpu().numpy()[:, rows, columns].T / 255
        sightings += seen
    normals = hull.face_normals[faces] + (1e-4, 2e-4, 0)
    onto_normal = Rotation.from_quat(
        np.column_stack([-normals[:, 1], normals[:, 0], np.zeros(count), 1 + normals[:, 2]])
    )
    spacing = math.sqrt(hull.area / count)
    splat = {
        "means": points,
        "scales": np.log(np.tile([0.8 * spacing, 0.8 * spacing, 0.15 * spacing], (count, 1))),
        "quats": onto_normal.as_quat(scalar_first=True),
        "opacities": np.zeros(count),
        "sh0": (colours / sightings.clip(min=1)[:, None] - 0.5)[:, None] / MEAN_HARMONIC,
        "shN": np.zeros((count, HARMONICS, 3)),
    }
    return {name: torch.tensor(values[sightings > 0], dtype=torch.float32) for name, values in splat.items()}


def _loss(splat: Splat, target: Target) -> tuple[Tensor, dict[str, Tensor]]:
    drawn, mask = render(splat, target.view), target.mask / 255
    area = mask.sum().clamp(min=1)
    photo = target.colour * (mask / 255)
    # A camera's exposure and white balance wander. Unforgiven, they would be painted in as ridges that face each view.
    means = [
        (each * weight).sum(dim=(1, 2), keepdim=True) + 1
        for each, weight in ((photo, drawn.alpha), (drawn.colour, mask))
    ]
    gain = (means[0] / means[1]).detach().clamp(0.4, 2.5) ** _EXPOSURE_FORGIVEN
    colour = (gain * drawn.colour - photo).abs().sum() / (3 * area)
    outline = (drawn.alpha - mask).abs().sum() / area
    # Left free, a splat paints the photos with a deep fog. These two draw it together into a surface.
    spread = ((drawn.depth_variance + 1e-6).sqrt() * (drawn.alpha.detach() * mask)).sum() / area
    thickness = splat["scales"].amin(dim=-1).exp().mean()
    return colour + 0.3 * outline + _DEPTH_SPREAD_COST * spread + _THICKNESS_COST * thickness, drawn.info


def fit_splat(
    hull: trimesh.Trimesh, silhouettes: Sequence[tuple[View, Mask]], budget: Budget, device: str, seed: int, show: Show
) -> Splat:
    """The `hull` is about one unit long, and at the origin."""
    coarse, fine = ([close_up(*each, budget.edge / part, device) for each in silhouettes] for part in (2, 1))
    seeded = _seed(hull, coarse, budget.gaussians // 4, seed)
    splat: Splat = {name: torch.nn.Parameter(values.to(device)) for name, values in seeded.items()}
    optimisers = {name: torch.optim.Adam([splat[name]], rate, eps=1e-15, fused=True) for name, rate in _RATES.items()}
    strategy = gsplat.DefaultStrategy(
        prune_opa=0.05,
        grow_grad2d=8e-4,
        grow_scale3d=0.004,
        refine_start_iter=budget.steps // 10,
        refine_stop_iter=3 * budget.steps // 4,
        refine_every=max(len(fine), budget.steps // 25),
        reset_every=budget.steps,  # never: a splat that starts on the hull has no floaters to clear
    )
    state, random = strategy.initialize_state(), np.random.default_rng(seed)
    torch.manual_seed(seed)
    order = np.concatenate([random.permutation(len(fine)) for _ in range(budget.steps // len(fine) + 1)])
    for step in range(budget.steps):
        show("splat", step, budget.steps)
        share = step / budget.steps
        loss, info = _loss(splat, (coarse if share < _COARSE_SHARE else fine)[order[step]])
        strategy.step_pre_backward(splat, optimisers, state, step, info)
        loss.backward()
        optimisers["means"].param_groups[0]["lr"] = _RATES["means"] / 30**share
        for name, optimiser in optimisers.items():
            if name != "shN" or share >= _COARSE_SHARE:  # or it explains away a surface in the wrong place
                optimiser.step()
            optimiser.zero_grad()
        if len(splat["means"]) >= budget.gaussians:
            strategy.grow_grad2d = math.inf
        strategy.step_post_backward(splat, optimisers, state, step, info)
    show("splat", budget.steps, budget.steps)
    return {name: values.detach() for name, values in splat.items()}


@torch.no_grad()
def psnr(splat: Splat, view: View, mask: Mask) -> float:
    """Inside the mask, at the frame's full size [dB]."""
    target = close_up(view, mask, device=str(splat["means"].device))
    errors = (render(splat, target.view).colour.clamp(max=1) - target.colour / 255)[:, target.mask > 127]
    return -10 * math.log10(max(errors.square().mean().item(), 1e-10))
