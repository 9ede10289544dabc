"""What the tests of the Isaac Lab extension share. Isaac Lab is slow to import, so each function imports it itself."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from phys2real.task.sampling import Solids


def task_cfg(*overrides, task="Phys2Real-Push-TBlock-Franka"):
    """A task's config, as Isaac Lab's command line builds it from these overrides."""
    from isaaclab_tasks.utils import resolve_task_config

    import phys2real_tasks  # noqa: F401

    return resolve_task_config(task, "rsl_rl_cfg_entry_point", overrides=overrides)[0]


def settings_of(cfg):
    from phys2real_tasks.settings import resolve_settings

    return resolve_settings(cfg)


def assert_the_solver_holds(task, physics):
    """Compare the task's random draws with MuJoCo Warp's own arrays, and not with the buffers that the task wrote."""
    solver = physics._solver  # Isaac Lab has no public way to its solver
    model = solver.mjw_model
    drawn = task.conditions
    body_labels = np.array(physics.get_model().body_label)[solver.mjc_body_to_newton.numpy()[0]]
    body = np.flatnonzero(np.char.endswith(body_labels, "/Object"))[-1]
    assert model.body_mass.numpy()[:, body] == pytest.approx(drawn.mass.numpy())
    assert model.body_ipos.numpy()[:, body, :2] == pytest.approx(drawn.com.numpy(), abs=1e-6)
    axes = Rotation.from_quat(model.body_iquat.numpy()[:, body], scalar_first=True).as_matrix()
    inertia = axes * model.body_inertia.numpy()[:, body, None] @ axes.transpose(0, 2, 1)
    assert inertia == pytest.approx(Solids.of([task.obj]).inertia_about_com(drawn.mass, drawn.com).numpy(), abs=2e-6)

    # MuJoCo derives this from the mass, in the captured graph that follows a reset.
    assert model.body_invweight0.numpy()[:, body, 0] == pytest.approx(1 / drawn.mass.numpy(), rel=1e-3)

    labels = np.array(physics.get_model().shape_label)[solver.mjc_geom_to_newton_shape.numpy()[0]]
    friction = model.geom_friction.numpy()[..., 0]
    table, rod, block = (friction[:, np.char.find(labels, name) >= 0] for name in ("/Table/", "/rod/", "/Object/"))
    assert pytest.approx(np.tile(drawn.table_friction, (2, 1))) == np.maximum(table, block).T
    assert pytest.approx(np.tile(drawn.rod_friction, (2, 1))) == np.maximum(rod, block).T
