"""The fifth stage: one closed surface from the splat's depth, the silhouettes and the table."""

from collections.abc import Sequence

import numpy as np
import open3d
import torch
from scipy import ndimage

from phys2real.scanning.fitting import close_up
from phys2real.scanning.hull import Field, Grid, largest_body
from phys2real.scanning.splat import Splat, render
from phys2real.scanning.stages import ShowProgress
from phys2real.scanning.view import Silhouette

_TRUNCATION_CELLS = 4.0
"""How far behind a surface a depth still counts, in cells."""
_MAX_DEPTH_SPREAD = 0.02
"""A pixel that blends depths farther apart lies on an edge or in fog, and is ignored [lengths of the object]."""


@torch.no_grad()
def fused_depth(
    grid: Grid, splat: Splat, silhouettes: Sequence[Silhouette], edge: int, show: ShowProgress
) -> tuple[Field, Field]:
    """The truncated signed distance at each point, and the number of views that it is the mean of."""
    cells = max(grid.shape)
    integration = open3d.pipelines.integration
    volume = integration.UniformTSDFVolume(
        cells * grid.pitch,
        cells,
        _TRUNCATION_CELLS * grid.pitch,
        integration.TSDFVolumeColorType.NoColor,
        grid.corner - grid.pitch / 2,
    )
    for done, (whole, mask) in enumerate(silhouettes):
        show("mesh", done, len(silhouettes))
        view = close_up(whole, mask, edge).view
        rendered = render(splat, view)
        is_surface = (rendered.alpha > 0.9) & (rendered.depth_variance < _MAX_DEPTH_SPREAD**2)
        depth = torch.where(is_surface, rendered.depth, 0.0)
        picture = open3d.geometry.RGBDImage()
        picture.depth = open3d.geometry.Image(depth.cpu().contiguous().numpy())
        (fx, _, cx), (_, fy, cy), _ = view.intrinsics
        camera = open3d.camera.PinholeCameraIntrinsic(*view.size, fx, fy, cx - 0.5, cy - 0.5)
        volume.integrate(picture, camera, view.world_to_camera)
    show("mesh", len(silhouettes), len(silhouettes))
    cube = np.asarray(volume.extract_volume_tsdf()).reshape(cells, cells, cells, 2)
    size_x, size_y, size_z = grid.shape
    tsdf, weights = np.moveaxis(cube[:size_x, :size_y, :size_z], -1, 0)
    return (_TRUNCATION_CELLS * grid.pitch * tsdf).astype(np.float32), weights.astype(np.float32)


def carved_by_depth(grid: Grid, hull: Field, distance: Field, views: Field) -> Field:
    """The `hull`, less the space that the results of `fused_depth` show to be empty. What few views reach is kept."""
    truncation = _TRUNCATION_CELLS * grid.pitch
    cautious = (views * distance - 0.25 * truncation) / (views + 1.0)  # as if one more view had found it well inside
    cautious = np.where(views >= 3, cautious, -0.5 * truncation)
    return largest_body(np.maximum(hull, ndimage.gaussian_filter(cautious, 0.6)))
