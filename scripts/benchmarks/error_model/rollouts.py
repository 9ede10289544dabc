"""Episodes of pushing in Isaac Lab with their true parameters, from the training distribution."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.rendered_objects import draw_object
from phys2real.engines.opening import open_engine
from phys2real.estimation.belief import Beliefs
from phys2real.files import write_whole
from phys2real.methods.batch import BatchController
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.runs.run import Run
from phys2real.task.action import target_to_action

STEPS = 45


def make_object(number: int, folder: Path) -> None:
    """A mallet, try square, bar or plate, of a size that depends on `number`. From 8 on, its CoM ranges wider."""
    subject = draw_object(number, np.random.default_rng(number))
    folder.mkdir()
    subject.mesh.export(path := folder.with_suffix(".stl"))
    import_mesh(path, folder, subject.name, subject.mass, units="m", com_range=1.0 + number // 8)


def record(run: Run, object_folder: Path, episodes: int, seed: int, out: Path) -> None:
    """A policy for another object pushes clumsily, which serves as well."""
    controller, frames, lost = BatchController(run, "vlm"), [], torch.zeros(episodes, dtype=torch.bool)
    with open_engine("isaaclab", object_folder, run.settings, episodes, STEPS + 1, "cpu", ()) as env:
        env.task.seed(seed)
        env.reset()
        truth = {name: values.clone().numpy() for name, values in vars(env.task.conditions).items()}
        controller.reset(truth["goal"], Beliefs(truth["com"] + 0.015 * truth["com_error"], np.ones((episodes, 2))))
        for _ in range(STEPS):
            frames.append(env.state.frame.joined().numpy())
            pose, rod, _ = env.state.frame
            target = rod.new_tensor(controller.step(pose.numpy(), rod.numpy()))
            lost |= env.step(target_to_action(target, env.state))[2].bool()
    arrays: dict[str, Any] = truth | {"frames": np.stack(frames, axis=1)}
    np.savez(stored := io.BytesIO(), **{name: values[~lost.numpy()] for name, values in arrays.items()})
    write_whole(out, stored.getvalue())
