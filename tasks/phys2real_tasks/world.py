"""The engine `isaaclab` as a `World` for trials: the Franka on Newton, with one object or several.

The scene, the solver and the way in which the arm is driven are those of the training task, without its managers.
The scene has no obstacles, and its table reaches beyond the workspace: a trial finds touches and falls by geometry.
"""

import math
import re
from typing import Any

import numpy as np
import torch
import warp as wp
from isaaclab.scene import InteractiveScene
from isaaclab.sim import SimulationContext
from isaaclab.sim.utils.stage import use_stage
from scipy.interpolate import make_interp_spline
from torch import Tensor

from phys2real.core.episode import DIVERGED, FELL, TOPPLED
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import limit_length
from phys2real.objects.fr3 import pushing_posture
from phys2real.sim.servo import PATH_SEGMENTS
from phys2real.sim.world import Contacts, Motion, WorldSetup
from phys2real.task.sampling import Solids
from phys2real_tasks.bodies import Bodies, mass_properties, place_arm, place_object, set_mass_properties, world_pose
from phys2real_tasks.mdp.actions import aims_along
from phys2real_tasks.physics import ContactTable
from phys2real_tasks.scene import fit_robot, fit_solver, spawn_trial_objects, use_substeps

TRIAL_SUBSTEPS = 2
"""Physics substeps in trials. Training does not need them, but they halve the CoM error from soft contacts."""
_ARM_ON_TABLE_FRICTION = 0.5
# In the table of contacts, the objects come first, and then these.
_PUSHER, _ARM, _TABLE = range(-3, 0)


class FrankaWorld:
    """A `World` with an environment for each trial. `launch.open_world` opens and closes it.

    Args:
        cfg: A `PushEnvCfg` with its presets resolved. Its scene and solver are changed in place.
        setup: The pusher, and each trial's objects.
    """

    _angles: Tensor
    """(n, 7): the joint angles that were last commanded [rad]."""

    def __init__(self, cfg: Any, setup: WorldSetup) -> None:
        self._setup = setup
        self._drive_lag = cfg.actions.rod.drive_lag
        self._names, spawned = spawn_trial_objects(cfg.scene, setup.objects)
        fit_robot(cfg.scene.robot, setup.settings)
        use_substeps(cfg.sim.physics, cfg.sim.dt, TRIAL_SUBSTEPS)
        self._samples_per_period = math.ceil(setup.settings.period / cfg.sim.dt - 1e-6)
        self.interval = cfg.sim.dt = setup.settings.period / self._samples_per_period
        fit_solver(cfg.sim.physics, cfg.sim.dt, *spawned, objects_per_env=len(self._names))

        self._sim = SimulationContext(cfg.sim)
        with use_stage(self._sim.stage):
            self._scene = InteractiveScene(cfg.scene)
            self._sim.register_interactive_scene(self._scene)
            self._sim.reset()
        self._scene.update(self.interval)
        self._bodies = [Bodies.zeros(len(setup.objects), setup.device) for _ in self._names]
        self._set_mass_properties()
        self._contacts = self._contact_table()
        self._sim.physics_manager.use_contact_table(self._contacts)
        self.reset()

    def reset(self) -> None:
        self._has_failed = np.zeros(len(self._setup.objects), bool)
        self._scene.reset()
        self._put_at_start(~self._has_failed)
        self._read_bodies()
        poses, pusher = (values.cpu().numpy().astype(float) for values in self._placement())
        self.pose: Array = poses
        # Single precision's error in the height would otherwise become a motion of the servo.
        self.pusher: Array = np.column_stack([pusher[:, :2], self._setup.pusher_start[:, 2]])

    def step(self, path: Array) -> Motion:
        touched = wp.to_torch(self._contacts.touched).zero_()
        firsts = range(0, path.shape[1] - 1, self._samples_per_period)
        parts = [self._follow(path[:, first : first + self._samples_per_period + 1]) for first in firsts]
        failures = {cause: np.any([part.failures[cause] for part in parts], axis=0) for cause in parts[0].failures}
        by_object = touched.cpu().numpy()[:, :_PUSHER] > 0
        contacts = Contacts(by_object[..., :_PUSHER], by_object[..., _PUSHER], by_object[..., _ARM])
        poses, pushers = np.hstack([part.pose for part in parts]), np.hstack([part.pusher for part in parts])
        return Motion(poses, pushers, failures, contacts)

    def _follow(self, path: Array) -> Motion:
        """Follow a path (n, k + 1, 3) of at most one control period, and then look for objects that are lost."""
        path = np.where(self._has_failed[:, None, None], self._setup.pusher_start[:, None], path)
        samples = []
        for angles in self._joint_targets(path):
            # Where the path is beyond the arm's reach, the arm waits.
            self._angles = torch.where(angles.isfinite().all(dim=1, keepdim=True), angles, self._angles)
            self._scene["robot"].actuators.target_command.set_position_index(value=wp.from_torch(self._angles))
            self._scene.write_data_to_sim()
            self._sim.step(render=False)
            self._scene.update(self.interval)
            self._read_bodies()
            samples.append(self._placement())
        poses, pushers = (torch.stack(each, dim=1).cpu().numpy().astype(float) for each in zip(*samples, strict=True))

        tests = {TOPPLED: Bodies.has_toppled, FELL: Bodies.has_fallen, DIVERGED: Bodies.has_diverged}
        failures = {
            cause: torch.stack(list(map(test, self._bodies)), dim=1).cpu().numpy() & ~self._has_failed[:, None]
            for cause, test in tests.items()
        }
        has_just_failed = np.any(list(failures.values()), axis=(0, 2))
        if has_just_failed.any():
            self._put_at_start(has_just_failed)  # a body that has diverged would slow the solver of every environment
        failed = self._has_failed = self._has_failed | has_just_failed
        poses[failed], pushers[failed] = self.pose[failed, None], self.pusher[failed, None]
        self.pose, self.pusher = poses[:, -1], pushers[:, -1]
        return Motion(poses, pushers, failures)

    def _joint_targets(self, path: Array) -> Tensor:
        """The joint angles (k, n, 7) for each physics step along a path (n, k + 1, 3), as training plans them."""
        steps = path.shape[1] - 1
        path_at = make_interp_spline(np.arange(steps + 1), path.swapaxes(0, 1), k=1)
        waypoints = path_at(np.linspace(0, steps, PATH_SEGMENTS + 1))
        waypoints[..., 2] += self._setup.settings.pusher.length
        flange = aims_along(self._tensor(waypoints), steps, self._drive_lag / (steps * self.interval))
        return pushing_posture(limit_length(flange[..., :2], self._setup.settings.workspace.outer), flange[..., 2])

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._setup.device)

    def _read_bodies(self) -> None:
        for name, bodies in zip(self._names, self._bodies, strict=True):
            bodies.read_motion(self._scene, name)

    def _placement(self) -> tuple[Tensor, Tensor]:
        """The objects' poses (n, m, 3) and the pusher's position (n, 3), as they were last read."""
        return torch.stack([bodies.object_pose() for bodies in self._bodies], dim=1), self._bodies[0].rod_tip.clone()

    def _put_at_start(self, chosen: np.ndarray) -> None:
        """Put the objects and the arm of the chosen environments (n,) at their starts, at rest."""
        setup = self._setup
        mask = torch.tensor(chosen, device=setup.device)
        for index, name in enumerate(self._names):
            starts = self._tensor([objects[index].start for objects in setup.objects])
            place_object(self._scene[name], world_pose(self._scene, starts), mask)
        flange = self._tensor(np.add(setup.pusher_start, (0.0, 0.0, setup.settings.pusher.length)))
        self._angles = pushing_posture(flange[:, :2], flange[:, 2])
        place_arm(self._scene["robot"], self._angles, mask)
        self._scene.write_data_to_sim()
        self._sim.forward()

    def _set_mass_properties(self) -> None:
        everyone = torch.ones(len(self._setup.objects), dtype=torch.bool, device=self._setup.device)
        for name, objects in zip(self._names, zip(*self._setup.objects, strict=True), strict=True):
            solids = Solids.of([each.obj for each in objects], self._setup.device)
            mass, com = self._tensor([each.mass for each in objects]), self._tensor([each.com for each in objects])
            set_mass_properties(self._scene[name], mass_properties(solids, mass, com), everyone)

    def _contact_table(self) -> ContactTable:
        """The friction of each pair of bodies. As in the engine `mujoco`, two objects have the greater of theirs."""
        trials, count = self._setup.objects, len(self._names)
        on_table = np.array([[each.table_friction for each in objects] for objects in trials])
        on_pusher = np.array([[each.pusher_friction for each in objects] for objects in trials])
        between_objects = np.maximum(on_table[:, None], on_table[..., None])
        rows = np.dstack([between_objects, on_pusher, on_pusher, on_table])
        friction = np.full((len(trials), count + 3, count + 3), _ARM_ON_TABLE_FRICTION)
        friction[:, :count], friction[..., :count] = rows, rows.swapaxes(1, 2)
        working_parts = "|".join(part.name for part in self._setup.settings.pusher.shape.working_parts)
        patterns = [*(f"/Objects/{name}/" for name in self._names), f"/Robot/rod/({working_parts})", "/Robot/", ""]
        owners = [
            next(index for index, pattern in enumerate(patterns) if re.search(pattern, label))
            for label in self._sim.physics_manager.get_model().shape_label
        ]
        return ContactTable.of(owners, friction, self._setup.device)
