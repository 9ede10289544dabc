"""Where a move should end: at a goal pose, at a place within a goal region, or at a parking place."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import shapely
from scipy import ndimage

from phys2real.control.arranging.tabletop import Item, Poses, Reach, Step, Tabletop, as_pose, gap_between, open_price
from phys2real.control.routing.plan import GOAL_GAP, edge_gap
from phys2real.control.routing.planner import Node, PoseGrid
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import Pose, length, polar, to_base_frame
from phys2real.task.goals import Goal, Region, footprint_at
from phys2real.task.scene import FREE, equal_yaws

_MOST_YAWS = 24
_EASY_GAP = 0.022
"""A goal is aimed at slightly off centre if it leaves less than this to a neighbour [m]."""
_LEAST_GAP = GOAL_GAP + 0.001
_OFF_CENTRE = np.vstack([(0.0, 0.0), *(polar(share, math.tau * np.arange(12) / 12) for share in (0.25, 0.5))])
"""The shifts of the aim that are tried, as shares of the goal's tolerance."""
PACKINGS = ((0.045, 0.015), (0.03, 0.01), (0.02, 0.004))
"""The gaps between the objects in a region, and from them to its edge [m], from the roomiest to the tightest."""
_HUGGING = 0.25
"""What it is worth, in metres of depth into a region, to take none of the room that the later objects could use."""
PARKING_GAP = 0.03
"""A parked object leaves this much to its neighbours, and to the goals of others [m]."""


def goal_poses(item: Item, goal: Sequence[float]) -> Array:
    """Return poses (k, 3) at which an object meets a goal pose or position exactly, with the goal's own yaw first."""
    count = equal_yaws(item.run.obj, item.run.settings.goal_yaw) if len(goal) == 3 else FREE
    turns = np.outer(np.linspace(0, math.tau, min(count or _MOST_YAWS, _MOST_YAWS), endpoint=False), (0, 0, 1))
    pose = np.array((*goal, 0.0)[:3])
    return pose + turns if count == FREE else item.shape.of_origin(item.shape.of_centroid(pose) + turns)


def goal_area(item: Item, goal: Goal) -> shapely.Geometry:
    """Return the area that an object covers at its goal, whatever its yaw there; or else its region."""
    if isinstance(goal, Region):
        return goal.polygon
    footprints = [footprint_at(item.run.obj, pose) for pose in goal_poses(item, goal)]
    return shapely.intersection_all(footprints)


def aims(
    table: Tabletop, name: str, poses: Poses, goal: Sequence[float], shunned: shapely.Geometry, slack: float
) -> list[Pose]:
    """Return the poses that an object could be aimed at now, to meet a goal pose or position.

    Args:
        table: The objects.
        name: The one to move.
        poses: Where they all lie.
        goal: Its goal.
        shunned: The goals of the others, which it should leave room for.
        slack: The goal's tolerance [m]. An aim is off centre by at most half of it.
    """
    item = table.items[name]
    occupied = table.occupied(name, poses)
    edge = item.run.surroundings.table

    def is_safe(pose: Array) -> bool:
        is_on_table = not edge or edge_gap(edge, item.com_area, pose) >= _LEAST_GAP
        return is_on_table and item.accepts(pose) and gap_between(item.hull(pose), occupied) >= _LEAST_GAP

    def room(pose: Array) -> float:
        return min(gap_between(item.hull(pose), occupied), gap_between(item.hull(pose), shunned), _EASY_GAP)

    found = {}
    for pose in goal_poses(item, goal):
        if room(pose) == _EASY_GAP and is_safe(pose):
            found[as_pose(pose)] = _EASY_GAP
        elif not found or max(found.values()) < _EASY_GAP:
            shifted = pose + np.pad(slack * _OFF_CENTRE, ((0, 0), (0, 1)))
            if (best := max(filter(is_safe, shifted), key=room, default=None)) is not None:
                found[as_pose(best)] = room(best)
    return [pose for pose, gap in found.items() if gap >= max(found.values()) - 0.002]


def step_to_aim(reach: Reach, name: str, choices: Sequence[Pose]) -> Step | None:
    """Return the cheapest step of the named object to one of the poses `choices`, or None if no route leads to any."""
    ends = [(node, pose) for pose in choices if (node := reach.node_beside(pose)) is not None]
    if not ends:
        return None
    node, pose = min(ends, key=lambda end: reach.cost[end[0]])
    return Step(name, "goal", reach.route(node, pose), float(reach.cost[node]))


def step_into_region(
    table: Tabletop,
    name: str,
    poses: Poses,
    region: Region,
    followers: Sequence[str],
    shunned: shapely.Geometry,
    packing: int,
) -> Step | None:
    """Return the step of an object to a place in a region, or None if it can reach none.

    The last object takes the nearest place. The others fill the region from its far side and its corners.

    Args:
        table: The objects.
        name: The one to move.
        poses: Where they all lie.
        region: Its goal.
        followers: The objects that have yet to enter the region.
        shunned: The goals of others, which it must not cover.
        packing: The first of `PACKINGS` to try.
    """
    item, reach = table.items[name], table.reach(name, poses)
    grid = reach.grid
    depth = grid.depth_in(region.polygon)
    nodes = np.argwhere(np.isfinite(reach.cost) & (depth > 0)[..., None])
    if not len(nodes):
        return None
    at = tuple(nodes.T)
    margins = depth[at[:2]] - item.shape.radius
    is_at_edge = margins < PACKINGS[0][1]
    rim = to_base_frame(item.shape.rim[:: math.ceil(len(item.shape.rim) / 32)], grid.poses(nodes[is_at_edge])[:, None])
    margins[is_at_edge] = -signed_distance(np.array(region.corners), rim).distance.max(axis=1)
    gaps = np.minimum(reach.graph.obstacle_gaps, gaps_to(grid, shunned))[at]

    score = reach.cost[at] + 0.02 * reach.graph.price[at]
    if followers:
        others = [table.items[each] for each in followers]
        source = np.mean(
            [each.centre(poses[follower]) for each, follower in zip(others, followers, strict=True)], axis=0
        )
        size = float(np.mean([each.shape.radius for each in others]))
        is_open = (depth > 0.7 * size) & (grid.clearance.distance(grid.centres) > 0.7 * size + PACKINGS[packing][0])
        span = (item.shape.radius + size + PACKINGS[packing][0]) / grid.spacing[0]
        taken = ndimage.gaussian_filter(is_open.astype(float), span / 2, mode="constant")
        score = 0.15 * score + (_HUGGING * taken - length(grid.centres - source))[at[:2]]

    for gap, margin in PACKINGS[packing:]:
        fitting = np.flatnonzero((gaps >= gap) & (margins >= margin))
        for index in fitting[score[fitting].argsort()]:
            node = tuple(nodes[index])
            pose = reach.pose(node)
            if item.accepts(pose) and region.polygon.covers(item.footprint(pose).buffer(margin / 2)):
                return Step(name, "goal", reach.route(node, pose), float(reach.cost[node]))
    return None


def gaps_to(grid: PoseGrid, area: shapely.Geometry) -> Array:
    """Return the object's distance from an area at each node (x, y, yaw) [m]. An overlap counts as negative."""
    if area.is_empty:
        return np.ones(grid.shape)
    rim = grid.clearance.rim[::2]
    points = np.vstack([rim, 0.65 * rim[::4], 0.3 * rim[::8]])  # the area may be small enough to lie within the rim
    return grid.gaps(grid.clearance.signed_millimetres(area), points)


def cost_onwards(table: Tabletop, name: str, poses: Poses, goal: Goal | None) -> Array:
    """Return the cost of taking an object to its goal from each node (x, y, yaw), among the others at `poses`.

    The objects that cover the goal are taken to be gone. For a region, it is only estimated.
    """
    item = table.items[name]
    if goal is None:
        return np.zeros(1)
    if isinstance(goal, Region):
        return -1.5 * table.reach(name, poses).grid.depth_in(goal.polygon).clip(max=0.0)[..., None]
    covering = table.near(goal_area(item, goal), poses, _LEAST_GAP)
    graph = table.graph(name, {other: pose for other, pose in poses.items() if other not in covering})
    centres = item.shape.of_centroid(goal_poses(item, goal))
    ends = [node for each in centres for node in graph.grid.joined(each, graph.is_free)[:1]]
    return graph.search_to(ends).cost / open_price(graph)


def parking_step(item: Item, name: str, reach: Reach, score: Array) -> tuple[Step, float] | None:
    """Return the step to the parking place with the least score, and that score; or None if none is finite.

    Args:
        item: The object to park.
        name: Its name.
        reach: Its routes.
        score: (x, y, yaw): the cost of parking at each node, apart from the route there.
    """
    score = score + reach.cost + 0.02 * reach.graph.price / open_price(reach.graph)
    cells = score.min(axis=2)
    for cell in np.argwhere(np.isfinite(cells))[cells[np.isfinite(cells)].argsort()]:
        node: Node = (cell[0], cell[1], int(score[*cell].argmin()))
        if item.can_park(pose := reach.pose(node)):
            return Step(name, "park", reach.route(node, pose), float(reach.cost[node])), float(score[node])
    return None


def goal_areas(items: Mapping[str, Item], goals: Mapping[str, Goal]) -> dict[str, shapely.Geometry]:
    """Return each object's `goal_area`."""
    return {name: goal_area(items[name], goal) for name, goal in goals.items()}
