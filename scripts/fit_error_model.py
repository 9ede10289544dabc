"""Record pushes in Isaac Lab, and train the filter's network on them. It takes about 20 minutes on one core."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import tyro
from benchmarks.error_model import network, rollouts

from phys2real.estimation.likelihood import NETWORK_FILE
from phys2real.files import write_whole
from phys2real.objects.model import find_object, load_object
from phys2real.runs.run import Run
from phys2real.terminal import note

BUILT_IN_SEEDS = (1000, 1001, 1002, 1003)
BUILT_IN_EPISODES = 512
SHAPES = (0, 1, 2, 3, 7, 8, 9, 11, 15)
"""The numbers of the rendered objects that are pushed beside the built-in ones."""
SHAPE_EPISODES = 192
TRAINING_STEPS = 9000


class Recording(NamedTuple):
    """One batch of episodes in Isaac Lab."""

    run: str
    """The shipped run whose policy pushes."""
    object_folder: Path
    episodes: int
    seed: int


def plan_recordings(work: Path) -> list[Recording]:
    """List what is to be recorded, and make the rendered objects that are not in `work` yet."""
    recordings = [
        Recording(name, find_object(name), BUILT_IN_EPISODES, seed)
        for name in ("tblock", "hammer")
        for seed in BUILT_IN_SEEDS
    ]
    for number in SHAPES:
        folder = work / f"shape-{number}"
        if not folder.exists():
            rollouts.make_object(number, folder)
        is_plate = number % 4 == 3
        recordings.append(Recording("tblock" if is_plate else "hammer", folder, SHAPE_EPISODES, BUILT_IN_SEEDS[0]))
    return recordings


def main(work: Path | None = None, out: Path = NETWORK_FILE) -> None:
    """Train the filter's network, and replace OUT with it. WORK keeps the rollouts, so a stopped run carries on."""
    with tempfile.TemporaryDirectory() as scratch:
        work = work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        recordings = plan_recordings(work)
        random = np.random.default_rng(0)
        parts = []
        for done, (run, folder, episodes, seed) in enumerate(recordings, start=1):
            path = work / f"{folder.name}.{seed}.npz"
            if not path.exists():
                rollouts.record(Run.open(run), folder, episodes, seed, path)
            parts += [network.examples(load_object(folder), path, mirror, random) for mirror in (False, True)]
            note(f"rollouts {done}/{len(recordings)}")
    torch.manual_seed(0)
    rows = torch.cat(parts)
    write_whole(out, network.as_onnx(network.train(rows, TRAINING_STEPS), rows))
    note(f"Trained on {len(rows) // 2:,} pushes and their mirror images: {out}")


if __name__ == "__main__":
    tyro.cli(main)
