import io
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from gsplat.cuda import _torch_impl as gsplat_reference
from scipy.spatial.transform import Rotation

from phys2real.scanning import splat as splats
from phys2real.scanning.rasteriser import rasterise
from phys2real.scanning.views import CameraView

VIEW = CameraView(
    Path("view.jpg"),
    (37, 26),  # neither is a whole number of tiles
    np.array([[60.0, 0, 17], [0, 55, 14], [0, 0, 1]]),
    rotation := Rotation.from_rotvec((0.3, -0.5, 0.2)).as_matrix(),
    -3 * rotation[2],
)


def cloud(count, seed=0, opacity=(0.1, 1.0)):
    random = np.random.default_rng(seed)
    values = {
        "means": random.normal(0, 0.3, (count, 3)),
        "quats": random.normal(size=(count, 4)),
        "scales": random.uniform(0.02, 0.25, (count, 3)),
        "opacities": random.uniform(*opacity, count),
        "features": random.random((count, 5)),
    }
    return {name: torch.tensor(each, dtype=torch.float32) for name, each in values.items()}


def pixel_by_pixel(means, quats, scales, opacities, features):
    """gsplat's own projection, and then every Gaussian at every pixel, in double precision."""
    means, quats, scales, opacities, features = (each.double() for each in (means, quats, scales, opacities, features))
    covariances, _ = gsplat_reference._quat_scale_to_covar_preci(quats, scales, compute_preci=False)
    camera = (torch.tensor(each)[None] for each in (VIEW.world_to_camera, VIEW.intrinsics))
    _, centres, depths, conics, _ = gsplat_reference._fully_fused_projection(means, covariances, *camera, *VIEW.size)
    y, x = torch.meshgrid(torch.arange(VIEW.size[1]) + 0.5, torch.arange(VIEW.size[0]) + 0.5, indexing="ij")
    image, light, is_open = 0, torch.ones_like(x, dtype=torch.float64), torch.ones_like(x, dtype=torch.bool)
    for index in depths[0].argsort():
        dx, dy, (xx, xy, yy) = x.double() - centres[0, index, 0], y.double() - centres[0, index, 1], conics[0, index]
        cover = (opacities[index] * torch.exp(-0.5 * (xx * dx**2 + yy * dy**2) - xy * dx * dy)).clamp(max=0.999)
        cover = cover * (cover >= 1 / 255)
        is_open = is_open & (light * (1 - cover) > 1e-4)
        image = image + features[index, :, None, None] * cover * is_open * light
        light = light * (1 - cover * is_open)
    return torch.cat([image, 1 - light[None]])


def drawn(gaussians):
    raster = rasterise(**gaussians, view=VIEW)
    return torch.cat([raster.features, raster.alpha[None]])


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def test_picture_and_gradients_match_a_plain_blend_of_gsplats_projection(device, threads):
    ours = {name: each.to(device).requires_grad_() for name, each in cloud(150).items()}
    plain = {name: each.requires_grad_() for name, each in cloud(150).items()}
    picture, expected = drawn(ours).cpu(), pixel_by_pixel(**plain)
    assert expected[-1].max() > 0.999 and expected[-1].min() < 0.01  # some pixels are full, and some empty
    assert (picture - expected).abs().max() < 5e-3 and (picture - expected).abs().mean() < 2e-5

    weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    for each in (picture, expected):
        (each * weights).sum().backward()
    for name in ours:
        assert (ours[name].grad.cpu() - plain[name].grad).norm() < 3e-3 * plain[name].grad.norm(), name


@pytest.mark.parametrize("name", ["means", "quats", "scales", "opacities", "features"])
def test_gradients_match_finite_differences(name):
    gaussians = cloud(6, seed=1, opacity=(0.5, 0.9))
    gaussians["scales"] += 0.8  # wider than the picture, so that no pixel crosses the cut at 1/255, which is a step
    weights = torch.rand(6, *VIEW.size[::-1], generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 0.3
    (drawn(gaussians | {name: (values := gaussians[name].clone().requires_grad_())}) * weights).sum().backward()

    step, differences = 2e-3, []
    for nudge in step * torch.eye(values.numel()).view(-1, *values.shape):
        up, down = (drawn(gaussians | {name: gaussians[name] + sign * nudge}).double() for sign in (1, -1))
        differences.append(((up - down) * weights).sum() / (2 * step))
    assert (values.grad.flatten() - torch.stack(differences)).norm() < 0.01 * values.grad.norm()


def test_gaussians_behind_the_camera_or_far_outside_draw_nothing():
    gaussians = cloud(3)
    gaussians["means"] = torch.tensor(np.array([-4 * rotation[2], 1e6 * rotation[0], VIEW.position])).float()
    assert not drawn(gaussians).any()


@pytest.fixture
def splat():
    gaussians, generator = cloud(40), torch.Generator().manual_seed(0)
    colours = {"sh0": torch.randn(40, 1, 3, generator=generator), "shN": torch.randn(40, 8, 3, generator=generator) / 3}
    shape = {"scales": gaussians["scales"].log(), "opacities": (0.9 * gaussians["opacities"]).logit()}
    return {"means": gaussians["means"], "quats": gaussians["quats"], **shape, **colours}


def test_harmonics_are_those_of_splat_viewers():
    directions = torch.nn.functional.normalize(torch.randn(20, 3, generator=torch.Generator().manual_seed(0)))
    expected = gsplat_reference._eval_sh_bases_fast(9, directions)
    assert torch.allclose(splats.harmonics(directions.T).T, expected[:, 1:], atol=1e-6)
    assert expected[0, 0].item() == pytest.approx(splats.MEAN_HARMONIC)


def test_a_splat_moved_with_its_camera_looks_the_same(splat):
    transform = trimesh.transformations.compose_matrix(scale=[0.3] * 3, angles=(1, -2, 0.5), translate=(0.1, 0.2, 0))
    before, after = splats.render(splat, VIEW), splats.render(splats.moved(splat, transform), VIEW.moved(transform))
    assert (before.colour - after.colour).abs().max() < 0.01
    assert torch.allclose(0.3 * before.depth[before.alpha > 0.5], after.depth[before.alpha > 0.5], atol=2e-3)


def test_the_ply_has_the_fields_that_viewers_read(splat):
    rows = trimesh.load(io.BytesIO(splats.as_ply(splat)), "ply").metadata["_ply_raw"]["vertex"]["data"]
    names = [
        "x",
        "y",
        "z",
        "opacity",
        *(
            f"{kind}_{n}"
            for kind, count in (("f_dc", 3), ("f_rest", 45), ("scale", 3), ("rot", 4))
            for n in range(count)
        ),
    ]
    assert set(rows.dtype.names) == set(names)
    assert np.allclose(rows["f_rest_16"], splat["shN"][:, 1, 1]) and np.allclose(rows["opacity"], splat["opacities"])
