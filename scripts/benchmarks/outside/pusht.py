"""Score a run in gym-pusht, by that environment's own rule: 95% of the goal covered within 300 steps.

The controller is given the state, the T's outline, the pusher's radius and the table, and no centre of mass.
"""

import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from benchmarks.side_environment import GYM_PUSHT, Ask, install, serving
from benchmarks.tables_of_results import Rows, markdown, rate
from phys2real import Controller
from phys2real.core.terminal import Progress
from phys2real.geometry.arrays import Array

METRES_PER_PIXEL = 0.0015
"""That makes the T 18 cm wide, and the pusher's radius 22.5 mm."""
TABLE = 512.0
OUTLINE = ((-60, 0), (60, 0), (60, 30), (15, 30), (15, 120), (-15, 120), (-15, 30), (-60, 30))
PUSHER_RADIUS = 15.0
GOAL = (256.0, 256.0, math.pi / 4)
"""These four are the environment's, in pixels."""
STIFFNESS = 100.0
DAMPING = 20.0
SUBSTEP = 0.01
SUBSTEPS = 10
"""Its pusher follows an action on a damped spring, for this many substeps."""


class Pusher:
    """Turns a target into the two actions that bring the environment's pusher there, at rest."""

    def __init__(self) -> None:
        kick = np.array([[1, 0, 0], [-STIFFNESS * SUBSTEP, 1 - DAMPING * SUBSTEP, STIFFNESS * SUBSTEP], [0, 0, 1]])
        drift = np.array([[1, SUBSTEP, 0], [0, 1, 0], [0, 0, 1]])
        step = np.linalg.matrix_power(drift @ kick, SUBSTEPS)  # of position, velocity and action
        self._coasting = step[:2, :2] @ step[:2, :2]
        self._steering = np.column_stack([step[:2, :2] @ step[:2, 2], step[:2, 2]])
        self._velocity = np.zeros(2)

    def actions(self, position: Array, target: Array) -> Array:
        """The actions (2, 2) in pixels, cut to the environment's action space."""
        coasted = self._coasting @ np.stack([position, self._velocity])
        actions = np.linalg.solve(self._steering, np.stack([target, np.zeros(2)]) - coasted).clip(0.0, TABLE)
        self._velocity = (coasted + self._steering @ actions)[1]
        return actions


def load_controller(run: str, method: str) -> Controller:
    """The environment ends an episode at its goal, so there is no need to hold still there."""
    with tempfile.TemporaryDirectory() as scratch:
        task = Path(scratch, "task.toml")
        task.write_text("holds_still = false\n")
        return Controller.load(
            run,
            method=method,
            task=task,
            object=METRES_PER_PIXEL * np.array(OUTLINE),
            pusher_radius=METRES_PER_PIXEL * PUSHER_RADIUS,
            workspace=METRES_PER_PIXEL * TABLE * np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
        )


def play(ask: Ask, controller: Controller, seed: int) -> dict[str, Any]:
    """One episode. Returns the server's last reply."""
    to_metres = np.array([METRES_PER_PIXEL, METRES_PER_PIXEL, 1.0])
    controller.reset(to_metres * GOAL)
    pusher = Pusher()
    reply = ask(seed)
    while not reply["ended"]:
        position, pose = np.split(reply["state"], [2])
        target = np.array(controller.step(to_metres * pose, METRES_PER_PIXEL * position)) / METRES_PER_PIXEL
        reply = ask(pusher.actions(position, target).tolist())
    return reply


def score(run: str, method: str, seeds: range) -> Rows:
    """Play one episode for each seed. The first call installs gym-pusht into .tools."""
    controller = load_controller(run, method)
    endings = []
    server = Path(__file__).with_name("pusht_server.py")
    with serving(install("gym-pusht", *GYM_PUSHT), server) as ask, Progress() as progress:
        for seed in seeds:
            endings.append(play(ask, controller, seed))
            progress.show("gym-pusht", len(endings), len(seeds))
    steps = [ending["steps"] for ending in endings if ending["success"]]
    return [
        ["Environment", "Method", "Success", "Median steps"],
        ["gym-pusht", f"`{method}`", rate(len(steps), len(seeds)), f"{np.median(steps):g}"],
    ]


def pusht_table(data: Path, work: Path) -> Rows:
    """The run `any` on the seeds 0 to 499."""
    return score("any", "filter", range(500))


def main(run: str = "any", /, method: str = "filter", seeds: int = 500, first_seed: int = 0) -> None:
    """Print the share of gym-pusht's episodes that succeed.

    Args:
        run: A run that takes any object.
        method: The method to try.
        seeds: The number of episodes.
        first_seed: The seed of the first episode. The others count up from it.
    """
    print(markdown(score(run, method, range(first_seed, first_seed + seeds))))


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
