"""Serve ManiSkill's PushT-v1, as it comes, over standard input and output. It runs in ManiSkill's own environment.

A request is a line of JSON: a seed, which begins an episode, or an offset of the stick's tip [m]. The stick is held at
the orientation in which it starts. Replies are in the frame of the arm's base.
"""

import json
import sys
import warnings

replies = sys.stdout
sys.stdout = sys.stderr
warnings.simplefilter("ignore")  # it misses a GPU

import gymnasium  # noqa: E402
import mani_skill.envs  # noqa: E402, F401
import numpy as np  # noqa: E402
from scipy.spatial.transform import Rotation  # noqa: E402

BASE = np.array([-0.615, 0.0, 0.0])
LONGEST_OFFSET = 0.1
LONGEST_TURN = -0.1
"""What an action of 1 means to the controller `pd_ee_delta_pose` [m, rad]."""

env = gymnasium.make(
    "PushT-v1", obs_mode="state_dict", control_mode="pd_ee_delta_pose", sim_backend="physx_cpu", render_backend="cpu"
)


def planar(position: np.ndarray, yaw: float) -> list[float]:
    return [*(position[:2] - BASE[:2]).tolist(), float(yaw)]


for line in sys.stdin:
    request = json.loads(line)
    if isinstance(request, int):
        observed, info = env.reset(seed=request)
        has_ended = False
        stick = upright = Rotation.from_quat(observed["extra"]["tcp_pose"][0, 3:], scalar_first=True)
    else:
        turn = (upright * stick.inv()).as_euler("XYZ")
        action = np.concatenate([np.divide(request, LONGEST_OFFSET), turn / LONGEST_TURN]).astype(np.float32)
        # The episode goes on after a success, as in ManiSkill's own measure `success_at_end`.
        observed, _, _, has_ended, info = env.step(action)
    tip, block, goal = (observed["extra"][name][0].numpy() for name in ("tcp_pose", "obj_pose", "goal_pos"))
    stick = Rotation.from_quat(tip[3:], scalar_first=True)
    reply = {
        "tip": (tip[:3] - BASE).tolist(),
        "pose": planar(block, 2 * np.arctan2(block[6], block[3])),
        "goal": planar(goal, env.get_wrapper_attr("goal_z_rot")),
        "ended": bool(has_ended),
        "success": bool(info["success"]),
    }
    print(json.dumps(reply), file=replies, flush=True)
