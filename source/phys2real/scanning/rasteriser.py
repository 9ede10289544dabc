"""Drawing 3D Gaussians: gsplat on CUDA, and the same picture on the CPU."""

import os
from dataclasses import dataclass
from typing import Any

import gsplat
import numpy as np
import torch
from torch import Tensor

from phys2real.core.plugins import describe
from phys2real.core.terminal import note
from phys2real.scanning import toolchain
from phys2real.scanning.compositing import MIN_ALPHA, composite
from phys2real.scanning.view import View

_NEAR = 0.01
_PIXEL_VARIANCE = 0.3
"""The variance that is added to each projected Gaussian, so that none falls between pixels [px²]."""


@dataclass(frozen=True)
class Raster:
    """Gaussians' features, blended into a picture."""

    features: Tensor
    """The sum (channels, height, width) of the features, each weighted by how much its Gaussian shows."""
    alpha: Tensor
    """The share (height, width) of each pixel that is covered."""
    info: dict[str, Any]
    """What gsplat's densification reads."""


def _rotation_matrices(quats: Tensor) -> Tensor:
    """The rotations (3, 3, n) of quaternions (n, 4), which are wxyz and of any length."""
    w, x, y, z = torch.nn.functional.normalize(quats.T.contiguous(), dim=0)
    rows = [
        [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
    ]
    return 2 * torch.stack([entry for row in rows for entry in row]).view(3, 3, -1)


def splat_device(device: str) -> str:
    """The device that splats are drawn on: this one, unless it is a GPU for which gsplat cannot compile."""
    if device == "cpu":
        return device
    if missing := toolchain.missing_programs():
        problem = f"gsplat needs {' and '.join(missing)} to compile its kernels"
    else:
        note("Trying gsplat on the GPU. The first time, it compiles for some minutes.")
        os.environ["PATH"] = toolchain.search_path()
        try:
            _draw_one_gaussian(device)
            return device
        except Exception as error:  # a compilation fails in any way at all
            problem = f"gsplat failed on the GPU ({describe(error)})"
    note(f"Warning: the splat is fitted on the CPU, more coarsely, as {problem}. For CUDA, {toolchain.REMEDY}.")
    return "cpu"


def _draw_one_gaussian(device: str) -> None:
    ones = torch.ones(1, 4, device=device)
    camera = torch.eye(4, device=device)[None]
    gaussian = ones[:, :3], ones, ones[:, :3], ones[:, 0], ones[:, :3]
    image, _, _ = gsplat.rasterization(*gaussian, camera, camera[:, :3, :3], width=16, height=16, packed=False)
    image.sum().item()  # an error shows only once the device has got there


def rasterise(means: Tensor, quats: Tensor, scales: Tensor, opacities: Tensor, features: Tensor, view: View) -> Raster:
    """Draw Gaussians: `means` and `scales` (n, 3), `quats` (n, 4), `opacities` (n,) and `features` (n, CHANNELS)."""
    width, height = view.size
    if means.is_cuda:
        images, alphas, info = gsplat.rasterization(
            means,
            quats,
            scales,
            opacities,
            features,
            means.new_tensor(view.world_to_camera)[None],
            means.new_tensor(view.intrinsics)[None],
            width,
            height,
            near_plane=_NEAR,
            eps2d=_PIXEL_VARIANCE,
            packed=False,
        )
        return Raster(images[0].permute(2, 0, 1), alphas[0, ..., 0], info)

    centres, depth, (xx, xy, yy) = _project(means, quats, scales, view)
    conics = torch.stack([yy, -xy, xx]) / (xx * yy - xy * xy).clamp(min=_PIXEL_VARIANCE**2)
    with torch.no_grad():
        radii = 3.33 * torch.stack([xx, yy], dim=-1).sqrt()
        in_frame = ((centres[0] + radii > 0) & (centres[0] - radii < means.new_tensor(view.size))).all(dim=-1)
        visible = in_frame & (depth > _NEAR) & (opacities > MIN_ALPHA)
        indices = visible.nonzero()[:, 0]
        nearest_first = indices[depth[indices].argsort()]
    gaussians = torch.cat([centres[0], conics.T, opacities[:, None], features], dim=-1)
    image, alpha = composite(gaussians.index_select(0, nearest_first), view.size)
    info = {
        "means2d": centres,
        "radii": (radii * visible[:, None])[None],
        "n_cameras": 1,
        "gaussian_ids": None,
        "width": width,
        "height": height,
    }
    return Raster(image, alpha, info)


def _project(
    means: Tensor, quats: Tensor, scales: Tensor, view: View
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    """The Gaussians in the picture: centres (1, n, 2) [px], depths (n,), and the covariances' xx, xy and yy [px²].

    Components come first throughout, as torch is several times slower along a last dimension of 3.
    """
    pose = means.new_tensor(view.world_to_camera)
    intrinsics = means.new_tensor(view.intrinsics)
    x, y, depth = pose[:3, :3] @ means.T + pose[:3, 3:]
    z = depth.clamp(min=_NEAR)
    across, down = x / z, y / z
    world_axes = _rotation_matrices(quats) * scales.T
    axes_x, axes_y, axes_z = (pose[:3, :3] @ world_axes.flatten(1)).view(3, 3, -1)

    # Far outside the picture the linearised projection would smear a Gaussian across it, so gsplat limits its slant.
    principal_point = view.intrinsics[:2, 2:]
    focal_lengths = view.intrinsics.diagonal()[:2, None]
    across_limits, down_limits = (np.outer(view.size, (-0.15, 1.15)) - principal_point) / focal_lengths
    wide = (axes_x - across.clamp(*across_limits) * axes_z) * (intrinsics[0, 0] / z)
    high = (axes_y - down.clamp(*down_limits) * axes_z) * (intrinsics[1, 1] / z)
    xx = (wide * wide).sum(0) + _PIXEL_VARIANCE
    xy = (wide * high).sum(0)
    yy = (high * high).sum(0) + _PIXEL_VARIANCE
    centres = intrinsics[:2, :2] @ torch.stack([across, down]) + intrinsics[:2, 2:]
    return centres.T[None], depth, (xx, xy, yy)
