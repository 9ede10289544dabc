"""Trials of several objects, before they run: who starts where, with which goal, and the drawn physical parameters.

Poses are in the robot's base frame [m, rad]. `evaluation.arranging` runs the scenes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely

from phys2real.control.arranging.sequencer import Sequencer
from phys2real.control.registry import default_method, find_method
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.estimation.prior import read_prior, require_on_object, shape_prior
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose
from phys2real.objects.model import require_usd
from phys2real.runs.compatibility import require_pushable_in_task, require_room
from phys2real.runs.run import ConfiguredRun
from phys2real.task.goals import Goal

if TYPE_CHECKING:
    from phys2real.task.state import Conditions

START_CLEARANCE = 0.03
"""The pusher starts this far above the tallest object, and at least this far from every obstacle [m]."""
OF_THE_CELL = ("position_noise", "yaw_noise", "pose_latency", "offset", "command_latency", "tracking_lag")
"""The fields of `Conditions` that describe the tracker and the arm, and so are the same for all objects of a trial."""
_TRIES = 1000


@dataclass(frozen=True)
class TableScene:
    """One trial of several objects. Each mapping is keyed by the objects' names."""

    runs: Mapping[str, ConfiguredRun]
    """The same run and task with each object. The task gives the tolerances, the table and the obstacles."""
    starts: Mapping[str, Pose]
    goals: Mapping[str, Goal]
    """An object that has no goal is to be left where it is."""
    seed: int | tuple[int, ...] = 0
    """Decides the masses, the centres of mass, the frictions, the noise, the latencies and the pusher's start."""
    priors: Mapping[str, Belief] = field(default_factory=dict)
    """By default, an object's prior is its centroid, with a wide standard deviation."""

    @property
    def first_run(self) -> ConfiguredRun:
        return next(iter(self.runs.values()))

    @cached_property
    def conditions(self) -> "Conditions":
        """The task's domain randomisation, with a row for each object. Its `goal` and `rod_start` are not used."""
        import torch  # a scene can be checked without it

        from phys2real.task.sampling import Sampler

        stream = np.random.SeedSequence(self.seed, spawn_key=(1,)).generate_state(1).item()
        objects = [run.obj for run in self.runs.values()]
        # Presets draw different amounts of random numbers, and runs of any preset must meet the same trial.
        settings = self.first_run.settings.model_copy(update={"frame": "contact"})
        drawn = Sampler(objects, settings, torch.Generator().manual_seed(stream)).draw(len(objects))
        drawn.start[:] = torch.tensor([self.starts[name] for name in self.runs])
        for name in OF_THE_CELL:
            getattr(drawn, name)[1:] = getattr(drawn, name)[0]
        return drawn

    @cached_property
    def pusher_start(self) -> Array:
        """(3,): a random place in the goal area that is clear of the obstacles, above all the objects [m]."""
        run = self.first_run
        pusher = run.settings.pusher
        blocked = shapely.union_all([shapely.Polygon(each.keep_out(pusher)) for each in run.surroundings.obstacles])
        free = run.settings.goal_area.region.difference(blocked.buffer(pusher.radius + START_CLEARANCE))
        if not free.is_empty:
            rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(2,)))
            places = rng.uniform(free.bounds[:2], free.bounds[2:], (_TRIES, 2))
            for place in places[shapely.contains_xy(free, places)]:
                return np.array([*place, max(each.obj.height for each in self.runs.values()) + START_CLEARANCE])
        raise InputError("The obstacles leave the pusher no room to start in. Move one of them.")

    def priors_for(self, method: str) -> dict[str, Belief]:
        """The prior that the method is given for each object. For `privileged`, its mean is the true centre of mass."""
        priors = {name: self.priors.get(name) or shape_prior(run.obj) for name, run in self.runs.items()}
        if find_method(method).prior != "truth":
            return priors
        coms = self.conditions.com.tolist()
        return {name: Belief(com, prior.sigma) for (name, prior), com in zip(priors.items(), coms, strict=True)}


def checked_priors(runs: Mapping[str, ConfiguredRun], push_anyway: bool) -> dict[str, Belief]:
    """Refuse any of a task's `[[objects]]` that cannot be simulated or pushed, and read the priors that they list.

    `runs` comes from `runs.objects.open_objects`. With `push_anyway`, an object that may topple is accepted.
    """
    priors = {}
    for listed in next(iter(runs.values())).protocol.objects:
        run = runs[listed.name]
        require_usd(run.object_folder)
        if listed.wanted is not None:  # the arranger leaves any other where it is, if it cannot be pushed
            require_room(run)
            require_pushable_in_task(run, push_anyway=push_anyway)
        if listed.prior is not None:
            priors[listed.name] = read_prior(Path(listed.prior), run.obj)
            require_on_object(priors[listed.name], run.obj)
    return priors


def listed_scenes(
    runs: Mapping[str, ConfiguredRun], priors: Mapping[str, Belief], episodes: int, seed: int
) -> Sequence[TableScene]:
    """The trials of a task's `[[objects]]`. Raises `InputError` if there is no plan from one of their starts.

    Args:
        runs: The run with each object, from `runs.objects.open_objects`.
        priors: The priors of the objects that have one.
        episodes: The number of trials.
        seed: Decides every draw.
    """
    protocol = next(iter(runs.values())).protocol
    goals = protocol.object_goals
    scenes = [
        TableScene(runs, protocol.object_starts(index), goals, (seed, index), priors) for index in range(episodes)
    ]
    method = default_method(scenes[0].first_run)
    for scene in {tuple(scene.starts.values()): scene for scene in scenes}.values():
        sequencer = Sequencer(runs, scene.priors_for(method), method)
        sequencer.reset(goals)
        sequencer.next_move(scene.starts)
    return scenes
