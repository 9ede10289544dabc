"""Episodes of pushing in Isaac Lab with their true parameters, from the training distribution."""

import io
from pathlib import Path

import numpy as np

from benchmarks.rendered_objects import draw_object
from phys2real.engines.opening import open_engine
from phys2real.estimation.belief import Beliefs
from phys2real.files import write_whole
from phys2real.learning.plan import COM_NOISE
from phys2real.methods.batch import BatchController
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.runs.run import Run
from phys2real.task.action import target_to_action

STEPS = 45
"""The control steps in an episode."""


def make_object(number: int, folder: Path) -> None:
    """Import a mallet, try square, bar or plate, of a size that depends on `number`.

    From 8 on, its centre of mass ranges wider.
    """
    drawn = draw_object(number, np.random.default_rng(number))
    folder.mkdir()
    mesh_file = folder.with_suffix(".stl")
    drawn.mesh.export(mesh_file)
    import_mesh(mesh_file, folder, drawn.name, drawn.mass, units="m", com_range=1.0 + number // 8)


def record(run: Run, object_folder: Path, episodes: int, seed: int, out: Path) -> None:
    """Write `frames` (episodes, STEPS, 7) and the fields of `Conditions` as an .npz, less any episode that was lost.

    The run may be of another object. Its policy then pushes clumsily, which serves as well.
    """
    controller = BatchController(run, "vlm")
    frames = []
    is_lost = np.zeros(episodes, dtype=bool)
    with open_engine("isaaclab", object_folder, run.settings, episodes, STEPS + 1, "cpu", groups=()) as env:
        env.task.seed(seed)
        env.reset()
        truth = {name: values.clone().numpy() for name, values in vars(env.task.conditions).items()}
        told_com = truth["com"] + COM_NOISE * truth["com_error"]
        controller.reset(truth["goal"], Beliefs(mean=told_com, sigma=np.ones((episodes, 2))))
        for _ in range(STEPS):
            frame = env.state.frame
            frames.append(frame.joined().numpy())
            target = controller.step(frame.object_pose.numpy(), frame.pusher.numpy())
            _, _, dones, _ = env.step(target_to_action(frame.pusher.new_tensor(target), env.state))
            is_lost |= dones.bool().numpy()

    arrays = truth | {"frames": np.stack(frames, axis=1)}
    stored = io.BytesIO()
    np.savez(stored, allow_pickle=False, **{name: values[~is_lost] for name, values in arrays.items()})
    write_whole(out, stored.getvalue())
