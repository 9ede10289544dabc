"""Serve a scene with franka-sim, enforcing the arm's motion limits. It runs in franka-sim's own environment.

Usage: franka_sim_server.py SCENE.xml HOST TRACKER_PORT JOINT_ANGLES...; `franka_sim_trial.py` starts it.
"""

import itertools
import json
import logging
import socket
import sys
import threading
import time

import mujoco
import numpy as np
from franka_sim.franka_sim_server import FrankaSimServer
from franka_sim.mujoco_franka_sim import FLANGE_OFFSET_Z, MujocoFrankaSim


class SceneWithObject(MujocoFrankaSim):
    """franka-sim's arm in our scene, starting at these joint angles [rad]."""

    def __init__(self, scene: str, joints: list[float]) -> None:
        super().__init__(model_path=scene)
        self._joints = joints
        self.update_ee_transform(np.eye(4))

    def initialize_simulation(self) -> None:
        super().initialize_simulation()
        self.model.body_gravcomp[self.model.body("object0_").id] = 0.0  # franka-sim floats every body
        self.data.qpos[:] = self.model.qpos0
        self.data.qvel[:] = 0.0
        self.data.qpos[self.arm_qpos_adr] = self._joints
        self.update_joint_positions(self._joints)
        self._position_feedforward.reset(self.latest_joint_positions)
        mujoco.mj_forward(self.model, self.data)

    def update_ee_transform(self, f_t_ee: np.ndarray) -> None:
        """franka-sim measures from link 7, where the arm measures from the flange."""
        super().update_ee_transform(f_t_ee)
        self._f_t_ee[2, 3] += FLANGE_OFFSET_Z


def track(simulation: SceneWithObject, host: str, port: int) -> None:
    """Send the object's true pose as a tracker does, about 100 times a second."""
    sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    sender.bind((host, 0))
    for frame in itertools.count():
        time.sleep(0.01)
        if simulation.running:
            x, y, z, qw, qx, qy, qz = simulation.data.joint("object0_").qpos.tolist()
            message = {"frame": frame, "position": [x, y, z], "quaternion": [qx, qy, qz, qw]}
            sender.sendto(json.dumps(message).encode(), (host, port))


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    scene, host, port, *angles = sys.argv[1:]
    simulation = SceneWithObject(scene, list(map(float, angles)))
    threading.Thread(target=track, args=(simulation, host, int(port)), daemon=True).start()
    FrankaSimServer(host, physics_sim=simulation, enable_gripper=False, enforce_motion_limits=True).start()
