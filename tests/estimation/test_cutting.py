import tracemalloc

import numpy as np
import pytest
import shapely

from phys2real.core.episode import Episode
from phys2real.estimation.pushes import LEAD_IN, OnlineCutter, Pushes, cut_into_pushes, proximity_in_chunks
from phys2real.sim.sensors import Trail


def straight(rows=21, period=0.1, step=0.011):
    """The rod goes along +x, and the object's x is the row's index."""
    index = np.arange(rows)
    zeros = np.zeros(rows)
    return Episode(period * index, np.column_stack([index, zeros, zeros]), np.column_stack([step * index, zeros]))


def spans(segments):
    return list(zip(segments.start_rows.tolist(), segments.end_rows.tolist(), strict=True))


def test_a_push_ends_at_the_first_detection_after_three_centimetres_or_at_the_last():
    episode = straight(rows=11)
    episode.pose[6] = np.nan
    segments = cut_into_pushes(episode)
    assert spans(segments) == [(0, 3), (3, 7), (7, 10)]
    assert segments.poses[..., 0].tolist() == [[0, 0, 3], [0, 3, 7], [3, 7, 10]]
    assert segments.path[1, :, 0] == pytest.approx(np.linspace(0.033, 0.077, 17))
    assert segments.ages[1] == pytest.approx(np.linspace(0.4, 0.0, 17), abs=1e-6)
    assert segments.lead_in[2, :, 0] == pytest.approx(0.077 - 0.11 * LEAD_IN, abs=1e-6)


def test_no_push_reaches_across_a_fault_or_a_long_absence():
    faults = np.arange(10) == 4
    assert spans(cut_into_pushes(straight(rows=11), faults)) == [(0, 3), (5, 8), (8, 10)]
    episode = straight(rows=40)
    episode.pose[4:36] = np.nan
    assert spans(cut_into_pushes(episode)) == [(0, 3), (36, 39)]


def test_latency_shifts_the_path_and_not_the_cuts():
    prompt = cut_into_pushes(straight())
    late = cut_into_pushes(straight(), latency=0.15)
    assert spans(late) == spans(prompt)
    assert late.path[1:] == pytest.approx(prompt.path[1:] - (0.15 * 0.11, 0))


def test_rows_that_share_a_timestamp_keep_their_own_rods():
    episode = straight(period=0.0)
    segments = cut_into_pushes(episode)
    assert segments.path[:, -1] == pytest.approx(episode.rod[segments.end_rows])


@pytest.mark.parametrize("rows", [1, 5])
def test_an_episode_without_two_detections_has_no_pushes(tblock, rows):
    episode = straight(rows)
    episode.pose[1:] = np.nan
    assert len(Pushes.of(cut_into_pushes(episode), tblock, 0.01)) == 0


def test_distances_to_an_outline_of_512_corners_are_right_and_take_little_memory():
    angles = np.linspace(0, 2 * np.pi, 512, endpoint=False)
    outline = (0.1 + 0.02 * np.cos(5 * angles))[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    points = np.random.default_rng(0).uniform(-0.15, 0.15, (100, 97, 2))
    tracemalloc.start()
    distance, _ = proximity_in_chunks(outline, points)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6  # all at once, each of a dozen arrays would take 40 MB

    polygon = shapely.Polygon(outline)
    assert np.abs(distance) == pytest.approx(shapely.distance(polygon.exterior, shapely.points(points)))
    assert np.array_equal(distance < 0, shapely.contains_xy(polygon, points[..., 0], points[..., 1]))


def test_a_log_and_live_steps_both_give_means_that_their_shares_of_the_path_explain():
    """The object keeps pace with the rod, so the mean of its detections is that of the waypoints."""
    t = 0.02 * np.arange(41)
    rod = np.column_stack([0.1 * t, 0 * t])
    pose = np.column_stack([rod, 0 * t])
    pose[[7, 8, 30]] = np.nan
    pose[12] = pose[11]  # a dropped frame
    cutter = OnlineCutter(period=0.4, max_step=0.04)
    assert cutter.add(pose[:1], rod[:1], rod[:1], None) is None
    for end in (20, 40):
        between = slice(end - 19, end)
        trail = Trail(t[end] - t[between], pose[None, between], rod[None, between])
        live = cutter.add(pose[[end]], rod[[end]], rod[[end]], trail)
    logged = cut_into_pushes(Episode(t, pose, rod))
    for segments in (live, logged):
        assert segments.counts.sum() == 36
        travel = segments.path - segments.path[:, :1]
        assert segments.seen[..., :2] == pytest.approx(segments.shares @ travel, abs=1e-5)
