"""Record pushes in Isaac Lab, and train the filter's network on them. It takes about 20 minutes on one core."""

import tempfile
from pathlib import Path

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
STEPS = 9000


def main(work: Path | None = None, out: Path = NETWORK_FILE) -> None:
    """Rollouts are kept in WORK, so that a stopped run carries on. OUT is replaced."""
    with tempfile.TemporaryDirectory() as scratch:
        work = work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        plan = [
            (name, find_object(name), BUILT_IN_EPISODES, seed)
            for name in ("tblock", "hammer")
            for seed in BUILT_IN_SEEDS
        ]
        for number in SHAPES:
            folder = work / f"shape-{number}"
            if not folder.exists():
                rollouts.make_object(number, folder)
            plan.append(("tblock" if number % 4 == 3 else "hammer", folder, SHAPE_EPISODES, BUILT_IN_SEEDS[0]))

        random = np.random.default_rng(0)
        parts = []
        for done, (policy, folder, episodes, seed) in enumerate(plan, start=1):
            path = work / f"{folder.name}.{seed}.npz"
            if not path.exists():
                rollouts.record(Run.open(policy), folder, episodes, seed, path)
            parts += [network.examples(load_object(folder), path, mirror, random) for mirror in (False, True)]
            note(f"rollouts {done}/{len(plan)}")
    torch.manual_seed(0)
    rows = torch.cat(parts)
    write_whole(out, network.as_onnx(network.train(rows, STEPS), rows))
    note(f"Trained on {len(rows) // 2:,} pushes and their mirror images: {out}")


if __name__ == "__main__":
    tyro.cli(main)
