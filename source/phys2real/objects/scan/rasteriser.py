"""Drawing 3D Gaussians: gsplat on CUDA, and the same picture on the CPU."""

from dataclasses import dataclass
from typing import Any

import gsplat
import numpy as np
import torch
from torch import Tensor

from phys2real.objects.scan.compositing import FAINTEST, composite
from phys2real.objects.scan.view import View

_NEAR = 0.01
_PIXEL_VARIANCE = 0.3
"""Added to each projected Gaussian, so that none falls between pixels [px²]."""


@dataclass(frozen=True)
class Raster:
    features: Tensor
    """(channels, height, width), each weighted by how much its Gaussian shows."""
    alpha: Tensor
    """(height, width)"""
    info: dict[str, Any]
    """What gsplat's densification reads."""


def axes_of(quats: Tensor) -> Tensor:
    """The rotations (3, 3, n) of quaternions (n, 4), which are wxyz and of any length."""
    w, x, y, z = torch.nn.functional.normalize(quats.T.contiguous(), dim=0)
    rows = [
        [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
    ]
    return 2 * torch.stack([entry for row in rows for entry in row]).view(3, 3, -1)


def rasterise(means: Tensor, quats: Tensor, scales: Tensor, opacities: Tensor, features: Tensor, view: View) -> Raster:
    """`means` and `scales` are (n, 3), `quats` (n, 4), `opacities` (n,) and `features` (n, CHANNELS)."""
    pose, intrinsics = means.new_tensor(view.world_to_camera), means.new_tensor(view.intrinsics)
    if means.is_cuda:
        images, alphas, info = gsplat.rasterization(
            means, quats, scales, opacities, features, pose[None], intrinsics[None], *view.size,
            near_plane=_NEAR, eps2d=_PIXEL_VARIANCE, packed=False,
        )  # fmt: skip
        return Raster(images[0].permute(2, 0, 1), alphas[0, ..., 0], info)

    # Components come first throughout: torch is several times slower along a last dimension of 3.
    x, y, depth = pose[:3, :3] @ means.T + pose[:3, 3:]
    z = depth.clamp(min=_NEAR)
    across, down = x / z, y / z
    along_x, along_y, along_z = (pose[:3, :3] @ (axes_of(quats) * scales.T).flatten(1)).view(3, 3, -1)
    # Far outside the picture the linearised projection would smear a Gaussian across it, so gsplat limits its slant.
    limits = (np.outer(view.size, (-0.15, 1.15)) - view.intrinsics[:2, 2:]) / view.intrinsics.diagonal()[:2, None]
    wide = (along_x - across.clamp(*limits[0]) * along_z) * (intrinsics[0, 0] / z)
    high = (along_y - down.clamp(*limits[1]) * along_z) * (intrinsics[1, 1] / z)
    xx, xy, yy = (wide * wide).sum(0) + _PIXEL_VARIANCE, (wide * high).sum(0), (high * high).sum(0) + _PIXEL_VARIANCE
    conics = torch.stack([yy, -xy, xx]) / (xx * yy - xy * xy).clamp(min=_PIXEL_VARIANCE**2)
    centres = (intrinsics[:2, :2] @ torch.stack([across, down]) + intrinsics[:2, 2:]).T[None]

    with torch.no_grad():
        radii = 3.33 * torch.stack([xx, yy], dim=-1).sqrt()
        in_frame = ((centres[0] + radii > 0) & (centres[0] - radii < means.new_tensor(view.size))).all(dim=-1)
        visible = in_frame & (depth > _NEAR) & (opacities > FAINTEST)
        order = visible.nonzero()[:, 0]
        order = order[depth[order].argsort()]
    gaussians = torch.cat([centres[0], conics.T, opacities[:, None], features], dim=-1)
    image, alpha = composite(gaussians.index_select(0, order), view.size)
    info = {"means2d": centres, "radii": (radii * visible[:, None])[None], "n_cameras": 1, "gaussian_ids": None}
    return Raster(image, alpha, info | {"width": view.size[0], "height": view.size[1]})
