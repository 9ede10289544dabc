"""The fifth stage: one closed surface from the splat's depth, the silhouettes and the table."""

from collections.abc import Sequence

import numpy as np
import open3d
import torch
from scipy import ndimage

from phys2real.objects.scan.fitting import close_up
from phys2real.objects.scan.hull import Field, Grid, largest_body
from phys2real.objects.scan.splat import Splat, render
from phys2real.objects.scan.stages import Show
from phys2real.objects.scan.view import Mask, View

_BAND = 4.0
"""How far behind a surface a depth still counts, in cells."""
_MAX_DEPTH_SPREAD = 0.02
"""Of the object's length. A pixel that blends depths farther apart lies on an edge, or in fog."""


@torch.no_grad()
def fused_depth(
    grid: Grid, splat: Splat, silhouettes: Sequence[tuple[View, Mask]], edge: int, show: Show
) -> tuple[Field, Field]:
    """The truncated signed distance at each point, and the number of views that it is the mean of."""
    cells, integration = max(grid.shape), open3d.pipelines.integration
    volume = integration.UniformTSDFVolume(
        cells * grid.pitch,
        cells,
        _BAND * grid.pitch,
        integration.TSDFVolumeColorType.NoColor,
        grid.corner - grid.pitch / 2,
    )
    for done, (whole, mask) in enumerate(silhouettes):
        show("mesh", done, len(silhouettes))
        view = close_up(whole, mask, edge).view
        drawn = render(splat, view)
        depth = drawn.depth * ((drawn.alpha > 0.9) & (drawn.depth_variance < _MAX_DEPTH_SPREAD**2))
        picture = open3d.geometry.RGBDImage()
        picture.depth = open3d.geometry.Image(depth.cpu().contiguous().numpy())
        (fx, _, cx), (_, fy, cy), _ = view.intrinsics
        camera = open3d.camera.PinholeCameraIntrinsic(*view.size, fx, fy, cx - 0.5, cy - 0.5)
        volume.integrate(picture, camera, view.world_to_camera)
    show("mesh", len(silhouettes), len(silhouettes))
    fused = np.asarray(volume.extract_volume_tsdf()).reshape(cells, cells, cells, 2)[tuple(map(slice, grid.shape))]
    return (_BAND * grid.pitch * fused[..., 0]).astype(np.float32), fused[..., 1].astype(np.float32)


def carved_by_depth(grid: Grid, hull: Field, distance: Field, views: Field) -> Field:
    """The `hull`, less the space that depths show to be empty. What few views reach stays solid."""
    doubt = 1.0  # as if one more view had found each point well inside
    believed = (views * distance - doubt * 0.25 * _BAND * grid.pitch) / (views + doubt)
    believed = np.where(views >= 3, believed, -0.5 * _BAND * grid.pitch)
    return largest_body(np.maximum(hull, ndimage.gaussian_filter(believed, 0.6)))
