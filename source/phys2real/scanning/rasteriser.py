"""A differentiable rasteriser of 3D Gaussians: gsplat on CUDA, and an equivalent of our own on the CPU.

gsplat has no CPU kernel for alpha compositing, so that step and its gradient are written here. The rules are gsplat's:
a Gaussian covers a pixel by `opacity * exp(-d' conic d / 2)`, at most 0.999 and not at all under 1/255, and a pixel
takes no more Gaussians once it is almost opaque.

The image is held in tiles of 4 x 4 pixels, one vector register each. Warp's own language has no such type, so the loops
are C++, which Warp compiles. A launch uses one thread on the CPU, so each thread takes every n-th row of tiles.

On CUDA, gsplat compiles its kernels at their first use. That path has never been run.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import gsplat
import numpy as np
import torch
import warp as wp
from torch import Tensor

from phys2real.core.plugins import describe
from phys2real.core.terminal import note
from phys2real.scanning import toolchain
from phys2real.scanning.views import CameraView

CHANNELS = 5
"""The features of a Gaussian: red, green, blue, depth and squared depth. The C++ below is written for five."""
MIN_ALPHA = 1 / 255
"""A Gaussian does not count in a pixel that it covers less."""
_TILE = 4
_MAX_THREADS = 8
_OPTIONS = {"enable_backward": False, "cpu_compiler_flags": "-march=native -ffp-contract=fast"}

_SHARED = """
typedef float Pixels __attribute__((vector_size(64), aligned(4)));
struct Gaussian { float x, y, xx, xy, yy, opacity, features[5]; };
// `taken` is how many of the Gaussians a pixel was open to. `behind` is the loss's gradient with respect to the log of
// the light that gets past the current one. On the way back, `features` are the gradient with respect to the picture.
struct Tile { Pixels features[5], light, taken, behind; };
const Pixels none = {}, across = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3},
    down = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
const float max_cover = 0.999f;
const float min_light = 1e-4f;
const int count = gaussians.shape[0];
const int rows = tiles.shape[0], columns = tiles.shape[1];

auto each_tile = [&](int index, auto work) {
    const Gaussian g = ((const Gaussian*)gaussians.data)[index];
    const float reach = 2 * wp::log(255 * g.opacity);
    const float determinant = g.xx * g.yy - g.xy * g.xy;
    const float wide = wp::sqrt(reach * g.yy / determinant), high = wp::sqrt(reach * g.xx / determinant);
    auto tile_at = [](float pixel, int end) { return pixel > 0 ? (pixel < 4 * end ? (int)(pixel / 4) : end) : 0; };
    const int top = tile_at(g.y - high, rows), bottom = tile_at(g.y + high + 4, rows);
    const int left = tile_at(g.x - wide, columns), right = tile_at(g.x + wide + 4, columns);
    for (int row = top + (thread + threads - top % threads) % threads; row < bottom; row += threads)
        for (int column = left; column < right; ++column) {
            Tile& tile = ((Tile*)tiles.data)[row * columns + column];
            const Pixels dx = across + (4 * column + 0.5f - g.x), dy = down + (4 * row + 0.5f - g.y);
            const Pixels distance = g.xx * dx * dx + 2 * g.xy * dx * dy + g.yy * dy * dy;
            const auto covered = (distance <= reach) & (tile.taken > (float)index);
            if (!__builtin_reduce_or(covered)) continue;
            // exp(-distance / 2), as the eighth power of a short series
            const Pixels s = (covered ? distance : none) * -0.0625f;
            Pixels e = 1 + s * (1 + s * (0.5f + s * (1 / 6.f + s * (1 / 24.f + s * (1 / 120.f + s * (1 / 720.f))))));
            e *= e;
            e *= e;
            e *= e * g.opacity;
            work(g, tile, dx, dy, covered ? (e < max_cover ? e : none + max_cover) : none);
        }
};
"""

_FORWARD = """
for (int index = 0; index < count; ++index)
    each_tile(index, [&](const Gaussian& g, Tile& tile, const Pixels&, const Pixels&, const Pixels& cover) {
        const auto is_full = tile.light * (1 - cover) <= min_light;
        const Pixels shown = is_full ? none : cover * tile.light;
        for (int k = 0; k < 5; ++k) tile.features[k] += g.features[k] * shown;
        tile.light = is_full ? tile.light : tile.light * (1 - cover);
        tile.taken = is_full ? none + (float)index : tile.taken;
    });
"""

_BACKWARD = """
for (int index = count - 1; index >= 0; --index) {
    Pixels sums[11] = {};  // in the order of a Gaussian's fields
    bool is_shown = false;
    each_tile(index, [&](const Gaussian& g, Tile& tile, const Pixels& dx, const Pixels& dy, const Pixels& cover) {
        const Pixels undo = 1 / (1 - cover);
        tile.light *= undo;
        const Pixels shown = cover * tile.light;
        Pixels own = none;
        for (int k = 0; k < 5; ++k) {
            sums[6 + k] += tile.features[k] * shown;
            own += tile.features[k] * g.features[k];
        }
        own *= shown;
        const Pixels by_log_cover = cover < max_cover ? own - tile.behind * cover * undo : none;
        tile.behind += own;
        sums[0] += by_log_cover * (g.xx * dx + g.xy * dy);
        sums[1] += by_log_cover * (g.xy * dx + g.yy * dy);
        sums[2] -= by_log_cover * dx * dx * 0.5f;
        sums[3] -= by_log_cover * dx * dy;
        sums[4] -= by_log_cover * dy * dy * 0.5f;
        sums[5] += by_log_cover * (1 / g.opacity);
        is_shown = true;
    });
    for (int field = 0; is_shown && field < 11; ++field) {
        float sum = 0;
        for (int pixel = 0; pixel < 16; ++pixel) sum += sums[field][pixel];
        gradient.data[11 * index + field] = sum;
    }
}
"""


@wp.func_native(_SHARED + _FORWARD)
def _forward(gaussians: wp.array2d[float], tiles: wp.array4d[float], thread: int, threads: int) -> None: ...


@wp.func_native(_SHARED + _BACKWARD)
def _backward(
    gaussians: wp.array2d[float], tiles: wp.array4d[float], thread: int, threads: int, gradient: wp.array2d[float]
) -> None: ...


@wp.kernel(module="unique", module_options=_OPTIONS)
def _blend(gaussians: wp.array2d[float], tiles: wp.array4d[float], thread: int, threads: int) -> None:
    _forward(gaussians, tiles, thread, threads)


@wp.kernel(module="unique", module_options=_OPTIONS)
def _unblend(
    gaussians: wp.array2d[float], tiles: wp.array4d[float], thread: int, threads: int, gradient: wp.array2d[float]
) -> None:
    _backward(gaussians, tiles, thread, threads, gradient)


@cache
def _pool() -> ThreadPoolExecutor:
    wp.init()
    for kernel in (_blend, _unblend):
        wp.load_module(kernel.module, device="cpu", block_dim=1)  # now, or every thread would compile it
    return ThreadPoolExecutor(_MAX_THREADS)


def _launch(kernel: wp.Kernel, per_thread: list[list[Any]]) -> None:
    def launch(arguments: list[Any]) -> None:
        wrapped = [wp.from_torch(each, requires_grad=False) if isinstance(each, Tensor) else each for each in arguments]
        wp.launch(kernel, 1, wrapped, device="cpu")

    list(_pool().map(launch, per_thread))


def _as_tiles(planes: Tensor) -> Tensor:
    """Cut planes (n, height, width) into tiles (rows, columns, n, 16), padded with zeros."""
    padded = torch.nn.functional.pad(planes, (0, -planes.shape[2] % _TILE, 0, -planes.shape[1] % _TILE))
    return padded.unflatten(2, (-1, _TILE)).unflatten(1, (-1, _TILE)).permute(1, 3, 0, 2, 4).flatten(3)


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gaussians: Tensor, height: int, width: int) -> Tensor:
        empty = torch.tensor([0.0] * CHANNELS + [1.0, len(gaussians), 0.0])  # features, light, taken and behind
        tiles = empty[:, None].repeat(math.ceil(height / _TILE), math.ceil(width / _TILE), 1, _TILE**2)
        ctx.threads = min(torch.get_num_threads(), _MAX_THREADS)
        _launch(_blend, [[gaussians, tiles, thread, ctx.threads] for thread in range(ctx.threads)])
        ctx.save_for_backward(gaussians, tiles)
        planes = tiles[:, :, : CHANNELS + 1].unflatten(3, (_TILE, _TILE)).permute(2, 0, 3, 1, 4)
        return planes.flatten(3).flatten(1, 2)[:, :height, :width].clone()

    @staticmethod
    def backward(ctx: Any, planes_gradient: Tensor) -> tuple[Tensor, None, None]:
        gaussians, after = ctx.saved_tensors
        by_features, by_light = _as_tiles(planes_gradient).split(CHANNELS, dim=2)
        light, taken, _ = after[:, :, CHANNELS:].split(1, dim=2)
        tiles = torch.cat([by_features, light, taken, by_light * light], dim=2).contiguous()
        gradients = torch.zeros(ctx.threads, *gaussians.shape)
        _launch(_unblend, [[gaussians, tiles, thread, ctx.threads, gradients[thread]] for thread in range(ctx.threads)])
        return gradients.sum(dim=0), None, None


def composite(gaussians: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The features (CHANNELS, height, width) and alpha (height, width) of `gaussians`, which are nearest first.

    Each is a row: the centre's x and y [px], the conic's xx, xy and yy [1/px²], the opacity, and the features.
    """
    if gaussians.dtype != torch.float32 or gaussians.shape[1] != 6 + CHANNELS:
        raise ValueError(f"Expected float32 (n, {6 + CHANNELS}), not {gaussians.dtype} {tuple(gaussians.shape)}.")
    width, height = size
    features, light = _Composite.apply(gaussians.contiguous(), height, width).split(CHANNELS)
    return features, 1 - light[0]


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
    """The device on which splats are drawn: `device`, or the CPU with a warning if gsplat cannot compile for it."""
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


def rasterise(
    means: Tensor, quats: Tensor, scales: Tensor, opacities: Tensor, features: Tensor, view: CameraView
) -> Raster:
    """Project 3D Gaussians into a view, and alpha-composite their features.

    Args:
        means: Their centres (n, 3), in the view's world frame.
        quats: Their orientations (n, 4), as w, x, y, z.
        scales: Their standard deviations (n, 3) along their own axes.
        opacities: Their opacities (n,), from 0 to 1.
        features: The values (n, CHANNELS) to blend.
        view: The camera.
    """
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
    means: Tensor, quats: Tensor, scales: Tensor, view: CameraView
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
