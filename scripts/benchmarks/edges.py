"""Planar trials towards goals that are as near a table's edge as the controller accepts. Part of `obstacles`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely
import torch

from phys2real.control.cases import Case
from phys2real.control.registry import find_method
from phys2real.control.routing.plan import GOAL_GAP, ComArea, ComAreas, edge_gap
from phys2real.core.belief import Belief, Beliefs
from phys2real.estimation.prior import shape_prior
from phys2real.evaluation.outcomes import judge
from phys2real.evaluation.trials import ROD_FARTHEST, run_trials, standard_trials, trial_sampler
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import polar, rotate, to_base_frame
from phys2real.runs.run import Run

PRIORS = ("no prior", "a fair prior", "a confident prior at a random place")
FAIR_SIGMA = 0.01
CONFIDENT_SIGMA = 0.003
SECONDS = 60.0
_TRIES = 10_000


class EdgeTrial(NamedTuple):
    """How one trial went."""

    prior: str
    """One of `PRIORS`."""
    cause: str | None
    """Why it failed, or None."""
    goal_inside: float
    """How far inside the edge the true centre of mass would be at the goal [m]. Negative if the goal would drop it."""
    least_inside: float
    """The least such distance during the trial [m]."""


def edge_trials(run: Run, method: str, each: int, seed: int) -> Iterator[EdgeTrial]:
    """So many trials for `each` of the `PRIORS`, with random true centres of mass, on one table with a random edge."""
    rng = np.random.default_rng(seed)
    outward = polar(1.0, rng.choice([-1, 1]) * rng.uniform(math.radians(45), math.radians(110)))
    on_edge = np.array([0.53, 0.0]) + 0.22 * outward * (0, 1) / abs(outward[1])
    corners = on_edge + rotate(np.array([(0, -2), (0, 2), (-2, 2), (-2, -2)]), math.atan2(outward[1], outward[0]))
    run = run.with_settings(table=tuple(map(tuple, corners.tolist())))

    kinds = [kind for kind in PRIORS for _ in range(each)]
    trials = standard_trials(run, [Case("random", None, shape_prior(run.obj), "")], len(kinds), seed)
    sampler = trial_sampler(run, seed + 1)
    coms, elsewhere = trials.com.numpy(), sampler.inside(run.obj.com_region, len(kinds)).numpy()
    cases = []
    for row, kind in enumerate(kinds):
        fair = Belief(rng.normal(coms[row], FAIR_SIGMA), (FAIR_SIGMA,) * 2)
        prior = (shape_prior(run.obj), fair, Belief(elsewhere[row], (CONFIDENT_SIGMA,) * 2))[PRIORS.index(kind)]
        cases.append(Case(kind, None, prior, "drawn"))
        area = ComAreas(run.obj, find_method(method)).believed(Beliefs.of(prior), 0)
        trials.start[row], trials.goal[row] = torch.tensor(_journey(run, area, outward, rng))
    trials.rod_start = sampler.rod_beside(trials.start, ROD_FARTHEST)

    steps = round(SECONDS * run.settings.rate)
    batches = run_trials(run, cases, [method], trials, engine="planar", steps=steps, seed=seed, device="cpu")
    for batch, com, goal in zip(batches, coms, trials.goal.numpy(), strict=True):
        (episode,) = batch.episodes
        assert episode.true_pose is not None
        inside = (on_edge - to_base_frame(com, np.vstack([goal, episode.true_pose]))) @ outward
        yield EdgeTrial(batch.case.name, judge(episode, run, SECONDS).cause, inside[0], inside[1:].min())


def _journey(run: Run, area: ComArea, outward: Array, rng: np.random.Generator) -> Array:
    """A start that is wholly on the table, and a goal that is accepted with under 5 mm to spare: poses (2, 3)."""
    region = run.settings.goal_area.region
    table = run.settings.table
    for _ in range(_TRIES):
        poses = rng.uniform((*region.bounds[:2], -math.pi), (*region.bounds[2:], math.pi), (2, 3))
        start, goal = poses
        goal[:2] += outward * (edge_gap(table, area, goal) - GOAL_GAP - rng.uniform(0.0005, 0.005))
        is_in_reach = shapely.contains_xy(region, *poses[:, :2].T).all() and 0.2 < math.dist(start[:2], goal[:2]) < 0.5
        if is_in_reach and edge_gap(table, run.obj.footprint, start) > 0.02:
            return poses
    raise RuntimeError(f"No start and goal at this edge were found for {run.obj.name}.")
