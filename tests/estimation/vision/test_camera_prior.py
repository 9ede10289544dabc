"""With a key, the depth camera's own picture of an unknown object gives its prior."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from depth_scenes import REGION, Studio

from phys2real.estimation.prior import read_prior, shape_prior
from phys2real.geometry.transforms import planar_transform
from phys2real.hardware.deployment_options import DeploymentOptions
from phys2real.hardware.simulated_cell.rendering import Placed, RenderedBody
from phys2real.hardware.unknown_object import UnknownObject
from phys2real.objects.model import find_object
from phys2real.perception.depth.client import WantedObject
from phys2real.perception.depth.pipeline import DepthPipeline
from phys2real.perception.depth.surface import require_mesh


@pytest.fixture(scope="module")
def arm():
    """Only what an arm passes on from its camera."""
    studio = Studio()
    observer = DepthPipeline(studio.camera, REGION, {"hammer": WantedObject()})
    hammer = Placed(RenderedBody(require_mesh(find_object("hammer")), (1, 1, 1)), planar_transform((0.55, 0.1, 0.3), 0))
    for _ in range(4):
        observer.process(studio.capture(hammer).frame, studio.posture())
    observer.look()
    return SimpleNamespace(seen_object=observer.seen_object, use_object=lambda obj, name: None)


def unknown(arm, vision=True):
    folder = Path("objects/seen-1" if vision else "objects/seen-2")
    seen = UnknownObject(arm, "hammer", folder.name, folder, DeploymentOptions("any", "sim", vision=vision))
    seen.save()
    return seen


def test_the_frame_is_sent_and_the_prior_is_kept_with_the_object(api, arm):
    api.script = [api.answers(x=0.0, y=8.0)]
    seen = unknown(arm)
    belief, source = seen.prior()
    seen.refine()
    assert belief.mean == pytest.approx((0.0, 0.08)) and "camera's picture" in source
    assert read_prior(Path("objects/seen-1/prior.json"), seen.obj) == belief
    images = [part for part in api.requests[0]["messages"][0]["content"] if part["type"] == "image"]
    assert len(api.requests) == 5 and len(images) == 2
    assert not any(api.key.encode() in path.read_bytes() for path in Path("objects/seen-1").iterdir())


def test_nothing_is_sent_if_the_user_says_so_and_a_failure_costs_only_the_prior(api, arm, capfd):
    api.script = [api.fails(401, "authentication_error")]
    seen = unknown(arm, vision=False)
    assert seen.prior()[0] == shape_prior(seen.obj) and not api.requests
    seen = unknown(arm)
    assert seen.prior()[0] == shape_prior(seen.obj) and api.requests
    assert "going on without a vision prior" in capfd.readouterr().err
