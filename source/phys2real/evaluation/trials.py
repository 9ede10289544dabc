"""Running trials: an engine supplies the tables, and the code behind `Controller` pushes on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from rsl_rl.env import VecEnv
from torch import Tensor

from phys2real.engines.opening import open_engine
from phys2real.errors import Phys2RealError
from phys2real.evaluation.protocol import standard_trials
from phys2real.methods.batch import BatchController, Method
from phys2real.methods.cases import Case
from phys2real.runs.run import Engine, Run
from phys2real.task.action import target_to_action
from phys2real.task.conditions import Conditions
from phys2real.task.observation import split_frame
from phys2real.task.task import PushTask


@dataclass(frozen=True)
class Trace:
    """One method on one case. Tensors are (trials, steps + 1, ...), from the start to the end of each trial."""

    pose: Tensor
    """The object's true pose; or its start, once it has toppled or left the table."""
    rod: Tensor
    belief: Tensor
    """(..., mean | sigma, x | y): what the policy was told."""
    ensemble: Tensor
    """As `belief`, for the students alone; NaN where the method does not use them."""
    doubt: Tensor
    """The probability that the prior is wrong; NaN where the method cannot tell."""
    com: Tensor
    """(trials, 2): the truth."""
    goal: Tensor
    """(trials, 3)."""

    def rows(self, rows: slice | list[int]) -> "Trace":
        return Trace(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})


def run_trials(
    run: Run,
    cases: Sequence[Case],
    methods: Sequence[Method],
    *,
    engine: Engine,
    episodes: int,
    steps: int,
    seed: int,
    device: str,
    on_step: Callable[[Method], None] = lambda method: None,
    longest_step: float | None = None,
    trials: Conditions | None = None,
) -> Iterator[tuple[Case, Method, Trace]]:
    """Every method meets the same starts, physical parameters and tracking noise: `trials`, or the standard ones."""
    controllers = {method: BatchController(run, method, longest_step=longest_step) for method in methods}
    trials = trials or standard_trials(run, cases, episodes, seed)
    prior = np.repeat([(case.prior.mean, case.prior.sigma) for case in cases], episodes, axis=0)

    with open_engine(engine, run.object_folder, run.settings, len(prior), steps + 1, device, ()) as (env, task):
        task.script = trials.to(device)
        for method, controller in controllers.items():
            task.generator.manual_seed(seed)
            env.reset()
            controller.reset(
                trials.goal.numpy(), trials.com.numpy() if method == "privileged" else prior[:, 0], prior[:, 1]
            )
            trace = _push(env, task, controller, steps, on_step)
            for index, case in enumerate(cases):
                yield case, method, trace.rows(slice(index * episodes, (index + 1) * episodes))


def _push(
    env: VecEnv, task: PushTask, controller: BatchController, steps: int, on_step: Callable[[Method], None]
) -> Trace:
    rows, lost = [], torch.zeros_like(task.frame[:, :1], dtype=torch.bool)
    for step in range(steps + 1):
        tracked_pose, rod, _ = split_frame(task.frame)
        if not task.frame.isfinite().all():
            raise Phys2RealError("The simulation gave a pose that is not finite. Check the object's mass and size.")
        target = controller.step(tracked_pose.cpu().numpy(), rod.cpu().numpy())
        belief = np.stack([controller.mean, controller.sigma], axis=1)
        ensemble = np.full_like(belief, np.nan) if controller.ensemble is None else np.stack(controller.ensemble, 1)
        pose = torch.where(lost, task.conditions.start, task.object_pose)
        doubt = np.full(len(belief), np.nan) if controller.doubt is None else controller.doubt
        rows.append((pose.cpu(), rod.cpu().clone(), *map(torch.tensor, (belief, ensemble, doubt))))
        if step < steps:
            ended = env.step(target_to_action(rod.new_tensor(target), tracked_pose, rod, task.settings))[2]
            lost |= ended.bool()[:, None]  # the engine starts it again, but there is no second try
            on_step(controller.method)
    poses, rods, beliefs, ensembles, doubts = (torch.stack(column, dim=1).float() for column in zip(*rows, strict=True))
    return Trace(
        poses, rods, beliefs, ensembles, doubts, task.conditions.com.cpu().clone(), task.conditions.goal.cpu().clone()
    )
