"""Train the method `diffusion` on the human demonstrations of Push-T, and score it in gym-pusht by that rule.

The humans moved the pusher faster than a `Controller` lets a rod go, so the policy's targets go straight to gym-pusht.
"""

import time
from pathlib import Path

import numpy as np
import tyro
from rich.progress import track

from benchmarks.any_object.pusht import GOAL, METRES_PER_PIXEL, OUTLINE, TABLE, Ask, gym_pusht
from phys2real.control.diffusion import ActionChunks
from phys2real.core.episode import Episode
from phys2real.core.reports import wilson
from phys2real.core.terminal import Progress
from phys2real.learning.demonstrations import demonstrations_of
from phys2real.learning.diffusion import Chunking, learn
from phys2real.objects.model import object_of_outline

PERIOD = 0.1
_TO_METRES = np.array([METRES_PER_PIXEL, METRES_PER_PIXEL, 1.0])


def read_episodes(path: Path) -> list[Episode]:
    """Its columns are the episode, the pusher's x and y, the block's x, y and angle, and the action's x and y."""
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    return [
        Episode(
            t=PERIOD * np.arange(len(rows)),
            pose=rows[:, 3:6] * _TO_METRES,
            rod=rows[:, 1:3] * METRES_PER_PIXEL,
            target=rows[:, 6:8] * METRES_PER_PIXEL,
        )
        for rows in np.split(table, 1 + np.flatnonzero(np.diff(table[:, 0])))
    ]


def succeeds(ask: Ask, graph: bytes, seed: int) -> bool:
    """Play one episode."""
    chunks = ActionChunks(graph, seed)
    goal = _TO_METRES[None] * GOAL
    reply = ask(seed)
    while not reply["ended"]:
        position, pose = np.split(np.array([reply["state"]]), [2], axis=1)
        target = chunks.next_target(pose * _TO_METRES, position * METRES_PER_PIXEL, goal)
        reply = ask((target / METRES_PER_PIXEL).clip(0.0, TABLE).tolist())
    return reply["success"]


def main(
    demonstrations: Path,
    /,
    steps: int = 10_000,
    planned: int = 16,
    executed: int = 2,
    seeds: int = 500,
    first_seed: int = 0,
) -> None:
    """Print the time that training takes, and the share of the episodes that succeed.

    Args:
        demonstrations: The 206 demonstrations as one CSV file, in gym-pusht's pixels.
        steps: Gradient steps.
        planned: The actions in a chunk.
        executed: Those of them that are carried out.
        seeds: How many episodes to play.
        first_seed: The first one's seed.
    """
    block = object_of_outline(METRES_PER_PIXEL * np.array(OUTLINE))
    shown = demonstrations_of(read_episodes(demonstrations), PERIOD)
    began = time.monotonic()
    with Progress() as progress:
        graph = learn(
            block, shown, steps, 0, lambda done: progress.show("training", done, steps), Chunking(planned, executed)
        )
    print(f"Trained on {len(shown)} demonstrations in {(time.monotonic() - began) / 60:.1f} minutes.")
    with gym_pusht() as ask:
        count = sum(succeeds(ask, graph, seed) for seed in track(range(first_seed, first_seed + seeds), "gym-pusht"))
    low, high = wilson(count, seeds)
    print(f"gym-pusht, diffusion: {count} of {seeds} ({low:.1%} to {high:.1%})")


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
