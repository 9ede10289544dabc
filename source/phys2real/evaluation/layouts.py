"""The obstacles of each trial: the task's own, or random ones. Every trial has a safe route.

Clutter is one to `MOST_IN_CLUTTER` convex pieces, of which the first blocks the straight line to the goal. A gate is a
gap in a wall across the workspace. It is `GATE_SPARE` wider than the object's narrow side, so a long object must turn.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
import torch

from phys2real.control.registry import find_method
from phys2real.control.routing.navigator import require_route
from phys2real.control.routing.plan import ComArea, ComAreas, enclosing_area, polygons_to_avoid
from phys2real.control.routing.planner import NoRouteError
from phys2real.control.scenarios import Scenario
from phys2real.core.belief import Beliefs
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import length, polar, rotate, to_base_frame
from phys2real.objects.outline import narrowest, width_across
from phys2real.runs.run import ConfiguredRun
from phys2real.task.environments import MIN_ROD_GAP
from phys2real.task.state import Conditions
from phys2real.task.surroundings import USUAL_HEIGHT, Layout, Obstacle

MOST_IN_CLUTTER = 5
CLUTTER_SIZES = (0.04, 0.16)
"""The range of the width of a piece of clutter [m]."""
END_GAP = 0.03
"""Random obstacles keep this far from the object's hull at its start and at its goal [m]."""
LEAST_JOURNEY = 0.35
"""The least distance from a random start to its goal, among random obstacles [m]."""
GATE_SPARE = 0.06
"""A gate is this much wider than the object's narrow side [m]."""
WALL_THICKNESS = 0.04
"""The thickness of a gate's walls [m]."""
_TRIES = 200


class LaidOutTrial(NamedTuple):
    """One trial's first pose (3,) and goal (3,), and its obstacles."""

    start: Array
    goal: Array
    layout: Layout


def com_area_of(
    run: ConfiguredRun, trials: Conditions, scenarios: Sequence[Scenario], methods: Sequence[str]
) -> ComArea:
    """The region in which any of the methods may at first believe the centre of mass to be.

    Args:
        run: The run, which gives the object.
        trials: The trials, whose true centres of mass count for a method that is told them.
        scenarios: The scenarios, whose priors count for the other methods.
        methods: The names of the methods.
    """
    areas = []
    for method in map(find_method, methods):
        beliefs = Beliefs.of(*(scenario.prior for scenario in scenarios))
        if method.prior == "truth":
            beliefs = Beliefs(trials.com.numpy(), np.zeros(trials.com.shape))
        of_method = ComAreas(run.obj, method)
        areas += [of_method.believed(beliefs, row) for row in range(len(beliefs.mean))]
    return enclosing_area(areas)


def among_obstacles(
    run: ConfiguredRun, trials: Conditions, scenarios: int, seed: int, com_area: ComArea | None = None
) -> tuple[Conditions, list[Layout]]:
    """Place the trials among the task's obstacles, and check that each has a safe route.

    A random start or goal without a route is drawn again. One that the task fixes raises `InputError`.

    Args:
        run: The run, which gives the object and the task.
        trials: The conditions, with the same number of rows for each scenario in turn.
        scenarios: The number of scenarios.
        seed: Decides the random layouts.
        com_area: The region of the object that a route must keep over the table. By default, its whole support.

    Returns:
        The conditions with their new starts and goals, and the obstacles of each trial of one scenario.
    """
    count = len(trials.start) // scenarios
    has_obstacles = run.surroundings.obstacles or run.protocol.trial.layout
    if not has_obstacles and not run.surroundings.table:
        return trials, [()] * count
    start, goal, rod = (values[:count].numpy().copy() for values in (trials.start, trials.goal, trials.rod_start))
    layouts = []
    for row in range(count):
        rng = np.random.default_rng([seed, row])
        placement = LaidOutTrial(start[row], goal[row], run.surroundings.obstacles)
        if run.protocol.trial.layout or run.protocol.trial.random:
            placement = _drawn(run, rng, row, com_area)
        start[row], goal[row] = placement.start, placement.goal
        stages = np.array([placement.start, placement.goal, *run.protocol.trial.then])
        for leg in itertools.pairwise(stages):
            require_route(run, placement.layout, *leg, com_area=com_area)
        if has_obstacles or run.protocol.trial.random:
            rod[row] = _rod_beside(run, placement, rng)
        layouts.append(placement.layout)
    placed = {"start": start, "goal": goal, "rod_start": rod}
    return replace(trials, **{name: torch.tensor(rows).repeat(scenarios, 1) for name, rows in placed.items()}), layouts


def fits_a_gate(run: ConfiguredRun) -> bool:
    """Whether the run's object is long enough that it must turn to pass a gate."""
    return narrowest(run.obj.footprint).metres + GATE_SPARE < width_across(run.obj.footprint)


def _drawn(run: ConfiguredRun, rng: np.random.Generator, row: int, com_area: ComArea | None) -> LaidOutTrial:
    """A random start, goal and layout with a safe route, for the trial with this index."""
    kinds: dict[str | None, Callable[[Array, Array], list[Array]]] = {
        None: lambda start, goal: [],
        "clutter": lambda start, goal: _clutter(run, rng, start, goal, 1 + row % MOST_IN_CLUTTER),
        "gate": lambda start, goal: _gate(run, start, goal),
    }
    for _, (start, goal) in zip(range(_TRIES), _journeys(run, rng), strict=False):
        polygons = kinds[run.protocol.trial.layout](start, goal)
        layout = (
            *run.surroundings.obstacles,
            *(Obstacle(polygon=each.tolist(), height=USUAL_HEIGHT) for each in polygons),
        )
        if _hulls(run, start, goal).distance(_solid(run, layout)) < END_GAP:
            continue
        try:
            require_route(run, layout, start, goal, com_area)
        except NoRouteError:
            continue
        return LaidOutTrial(start, goal, layout)
    raise InputError(
        f"No start and goal with a safe route were found for {run.obj.name} in {_TRIES} tries. "
        "Widen the workspace or the table, or take some obstacles away."
    )


def _journeys(run: ConfiguredRun, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
    """Random starts and goals, uniform over the goal area. With a random layout, they are far apart."""
    area = run.settings.goal_area.region
    for _ in range(1000 * _TRIES):
        places = rng.uniform(area.bounds[:2], area.bounds[2:], (2, 2))
        is_far = length(places[1] - places[0]) >= LEAST_JOURNEY or not run.protocol.trial.layout
        if is_far and shapely.contains_xy(area, *np.vstack([places, places.mean(axis=0)]).T).all():
            start, goal = np.column_stack([places, rng.uniform(-math.pi, math.pi, 2)]).astype(np.float32)
            yield start, goal


def _clutter(run: ConfiguredRun, rng: np.random.Generator, start: Array, goal: Array, count: int) -> list[Array]:
    """Random convex polygons. The first blocks the straight line to the goal, and the others stand around it."""
    ends = _hulls(run, start, goal)
    polygons: list[Array] = []
    for _ in range(_TRIES):
        corners = rng.integers(3, 7)
        angles = math.tau * (np.arange(corners) + rng.uniform(-0.25, 0.25, corners)) / corners
        shape = polar(rng.uniform(*CLUTTER_SIZES) / 2, angles) * (1.0, rng.uniform(0.5, 1.0))
        share, scatter = (rng.uniform(-0.1, 1.1), 0.14) if polygons else (rng.uniform(0.3, 0.7), 0.02)
        centre = start[:2] + share * (goal[:2] - start[:2]) + rng.normal(0.0, scatter, 2)
        polygon = centre + rotate(shape, rng.uniform(0, math.tau))
        others = shapely.union_all(list(map(shapely.Polygon, polygons)))
        is_free = ends.distance(shapely.Polygon(polygon)) >= END_GAP and not others.intersects(shapely.Polygon(polygon))
        if is_free and run.workspace.contains(*centre):
            polygons.append(polygon)
        if len(polygons) == count:
            return polygons
    return [start[:2] + np.array([(0, 0), (0.01, 0), (0, 0.01)])]  # it is over the start, so the draw is dropped


def _gate(run: ConfiguredRun, start: Array, goal: Array) -> list[Array]:
    """Two walls across the workspace, halfway to the goal, with the gate between them."""
    x, y = goal[:2] - start[:2]
    middle = (start[:2] + goal[:2]) / 2
    near = (narrowest(run.obj.footprint).metres + GATE_SPARE) / 2
    walls = []
    for direction in (math.atan2(y, x) + math.pi / 2, math.atan2(y, x) - math.pi / 2):
        reaches = np.arange(near + 0.03, 3.0, 0.01)
        is_inside = shapely.contains_xy(run.workspace.region, *(middle + polar(reaches, np.array(direction))).T)
        far = reaches[is_inside.argmin()] + WALL_THICKNESS
        walls.append(
            middle
            + rotate(shapely.box(near, -WALL_THICKNESS / 2, far, WALL_THICKNESS / 2).exterior.coords[:-1], direction)
        )
    return walls


def _hulls(run: ConfiguredRun, *poses: Array) -> shapely.Geometry:
    outlines = shapely.polygons(to_base_frame(np.array(run.obj.footprint), np.array(poses)[:, None]))
    return shapely.union_all(shapely.convex_hull(outlines))


def _solid(run: ConfiguredRun, layout: Layout) -> shapely.Geometry:
    return shapely.union_all(list(map(shapely.Polygon, polygons_to_avoid(run, layout).values())))


def _rod_beside(run: ConfiguredRun, placement: LaidOutTrial, rng: np.random.Generator) -> Array:
    """A random start (2,) for the pusher, beside the object, in the workspace and clear of the obstacles."""
    pusher = run.settings.pusher
    gap = max(pusher.reach(run.obj.height), pusher.radius + MIN_ROD_GAP)
    around = _hulls(run, placement.start).buffer(gap + 0.005).exterior
    room = run.workspace.region.buffer(-0.005).difference(_solid(run, placement.layout).buffer(pusher.radius + 0.01))
    free = around.intersection(room)
    if free.is_empty:
        raise NoRouteError("The obstacles leave the pusher no room beside the object's start. Move one of them.")
    return np.array(free.interpolate(rng.random(), normalized=True).coords[0])
