"""The options that describe an evaluation.

`phys2real eval` adds to these only where the trials run, where the results go and how they are shown. This module is
quick to import, as `--help` needs it.
"""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import NamedTuple

from phys2real.core.belief import Belief
from phys2real.core.options import (
    Options,
    option,
    push_anyway_option,
    rate_option,
    seed_option,
    speed_option,
    task_option,
)
from phys2real.runs.info import TrialEngine

ISAAC_LAB_START = "Starting Isaac Lab. The first time on a machine, it compiles its kernels for about 4 minutes."


class DefaultEpisodes(NamedTuple):
    """An engine's default numbers of trials."""

    per_scenario: int
    per_envelope_value: int
    per_suite_task: int | None
    """None if the suite does not run on the engine."""


DEFAULT_EPISODES = {
    "planar": DefaultEpisodes(1000, 64, 100),
    "mujoco": DefaultEpisodes(32, 8, 20),
    "isaaclab": DefaultEpisodes(128, 8, None),
}


@dataclass(frozen=True)
class EvaluationOptions(Options):
    """Which runs, objects and methods are evaluated, in which simulator, and on which trials."""

    runs: tuple[str, ...] = option(
        "Run folders, or shipped runs: any, tblock or hammer. Several are compared in the first one's task, and pooled "
        "if they differ only in their training seed.",
        metavar="RUN...",
        positional=True,
    )
    _: KW_ONLY
    object: tuple[str, ...] = option(
        "For a run that can push any object: object folders or built-in objects, each of which is evaluated. Default: "
        "the object of another given run, or those that the run was trained on. The shipped run `any` needs this.",
        (),
        metavar="OBJECT...",
    )
    methods: tuple[str, ...] | None = option(
        "Any of privileged, dr, vlm, rma, fused, filter, probe, mpc and diffusion; or your own, as module:factory. "
        "Default: the first six, or filter alone if the task lists [[objects]].",
        None,
        metavar="METHOD...",
    )
    episodes: int | None = option(
        "Trials for each scenario and method. "
        f"Default: {DEFAULT_EPISODES['planar'].per_scenario:,} on the planar engine, "
        f"{DEFAULT_EPISODES['mujoco'].per_scenario} in MuJoCo, "
        f"{DEFAULT_EPISODES['isaaclab'].per_scenario} in Isaac Lab.",
        None,
    )
    task: Path | None = task_option(
        "the trial, several objects, the tolerances, the pusher, the workspace or the domain randomisation"
    )
    speed: float | None = speed_option()
    rate: float | None = rate_option()
    prior: Belief | Path | None = option(
        "A prior file for the centre of mass (in Python, also a Belief). Default: each scenario's own prior.",
        None,
        metavar="FILE",
    )
    engine: TrialEngine | None = option(
        "The simulator: the planar model; plain MuJoCo, where objects can tip, fall and hit obstacles; or the whole "
        "Franka in Isaac Lab. Default: planar, or mujoco if the task lists [[objects]].",
        None,
    )
    suite: bool = option(
        "Score one run on the suite's fixed tasks, in place of the standard trial. By default, each has "
        f"{DEFAULT_EPISODES['planar'].per_suite_task} trials ({DEFAULT_EPISODES['mujoco'].per_suite_task} in MuJoCo).",
        False,
    )
    seconds: float | None = option("Time limit for each goal [s]. Default: the task's, usually 40.", None)
    scenarios: tuple[str, ...] = option(
        "The object's scenarios to run, or `random` for the training distribution. Default: all of the object's own.",
        (),
        metavar="NAME...",
    )
    sweep: bool = option(
        "Also vary the prior's error, the pose noise, the latency and the control rate, one at a time. This takes 13 "
        "times as long.",
        False,
    )
    sweep_prior: tuple[float, ...] = option(
        "Repeat each scenario with the y of its prior's mean at each of these values [m].", (), metavar="Y..."
    )
    envelope: bool = option(
        "Also find the operating envelope: where the success rate falls, one factor at a time. By default, each value "
        f"has {DEFAULT_EPISODES['planar'].per_envelope_value} trials on the planar engine, and "
        f"{DEFAULT_EPISODES['mujoco'].per_envelope_value} on the others.",
        False,
    )
    push_anyway: bool = push_anyway_option()
    seed: int = seed_option("Random seed for the starts, the physical parameters and the noise.")
