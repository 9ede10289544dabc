"""The simulated depth camera keeps what has not changed from frame to frame. That must never show."""

import numpy as np
import trimesh

from phys2real.geometry.transforms import transform
from phys2real.hardware.simulated_cell.rendering import SHAPE, DepthRenderer, Placed, RenderedBody, StereoSensor
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.perception.observations import TablePlane


def test_a_sensor_that_has_seen_other_scenes_measures_as_a_new_one_does():
    random = np.random.default_rng(0)
    warp, noise, chance = random.normal(size=(3, *SHAPE)).astype(np.float32)
    used = StereoSensor(0.001 * warp)
    for _ in range(12):
        depth = np.full(SHAPE, 1.5, np.float32)
        row, column = random.integers((-40, -40), SHAPE)
        depth[max(row, 0) : row + 60, max(column, 0) : column + 60] = random.uniform(0.3, 1.4)
        depth[200:260, 300:340] = 0.5
        inputs = depth, depth < 0.6, noise, chance
        assert np.abs(used.measure(*inputs) - StereoSensor(0.001 * warp).measure(*inputs)).max() < 0.0011


def test_a_body_that_moves_by_a_little_in_each_frame_is_drawn_where_it_is():
    box = RenderedBody(trimesh.creation.box((0.1, 0.1, 0.1)), (0.5, 0.5, 0.5))
    depths = []
    for places in (np.linspace(0.5, 0.51, 11), np.full(11, 0.51)):
        renderer = DepthRenderer(ROBOT_FROM_CAMERA, TablePlane(0.0), seed=0)
        *_, frame = (renderer.render([Placed(box, transform((x, 0.0, 0.05)))], 0.0) for x in places)
        depths.append(frame.depth)
    assert np.abs(depths[0] - depths[1]).max() < 0.0011
