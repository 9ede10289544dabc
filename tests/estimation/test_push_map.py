"""The push map, against the plain reference of the pushing mechanics."""

import numpy as np
from reference_mechanics import push_plainly

from phys2real import Belief
from phys2real.estimation.push_map import push_map
from phys2real.objects.feet import ELLIPSOID


def test_pushes_turn_the_object_as_the_map_says(tblock):
    com = np.array([0.01, 0.05])
    segments, effects = push_map(tblock, Belief(com.tolist(), (0.001, 0.001)))
    turns = {"anticlockwise": [], "straight": [], "clockwise": []}
    for (start, end), effect in list(zip(segments, effects, strict=True))[1::3]:
        inwards = np.array([start[1] - end[1], end[0] - start[0]]) / np.linalg.norm(end - start)
        path = (start + end) / 2 + np.outer([-0.0011, 0.0], inwards)
        turns[effect].append(push_plainly(tblock.outline, 0.001, path, com, 0.06, np.array(ELLIPSOID), 0.5)[2])
    assert max(turns["clockwise"]) < 0 < min(turns["anticlockwise"])
    assert np.abs(turns["straight"]).max() < 0.4 * np.abs(turns["clockwise"]).max()


def test_a_vague_belief_promises_no_straight_push(tblock):
    effects = push_map(tblock, Belief((0.0, 0.03), (0.03, 0.04))).effects
    assert set(effects) == {"anticlockwise", "clockwise", "unsure"}
