"""Serve FetchPush, as it comes, over standard input and output. It runs in Gymnasium-Robotics' own environment.

A request is a line of JSON: a seed, which begins an episode, or an offset of the gripper [m]. Replies are in a frame
that has the middle of the table at (0.6, 0).
"""

import json
import sys

import gymnasium
import numpy as np

ORIGIN = np.array([0.7, 0.75, 0.4])
LONGEST_OFFSET = 0.05
"""What an action of 1 means [m]."""

replies = sys.stdout
sys.stdout = sys.stderr
env = gymnasium.make("gymnasium_robotics:FetchPush-v4")


def yaw_of(roll: float, pitch: float, yaw: float) -> float:
    """The heading of a level edge of a cube with these Euler angles, whichever face it lies on [rad]."""
    from gymnasium_robotics.utils.rotations import euler2mat

    edges = euler2mat(np.array([roll, pitch, yaw])).T
    x, y, _ = next(edge for edge in edges if abs(edge[2]) < 0.7)
    return float(np.arctan2(y, x))


for line in sys.stdin:
    request = json.loads(line)
    if isinstance(request, int):
        observed, info = env.reset(seed=request)
        has_ended = False
    else:
        observed, _, _, has_ended, info = env.step(np.append(np.divide(request, LONGEST_OFFSET), 0.0))
    state = observed["observation"]
    reply = {
        "tip": (state[:3] - ORIGIN).tolist(),
        "pose": [*(state[3:5] - ORIGIN[:2]).tolist(), yaw_of(*state[11:14])],
        "goal": (observed["desired_goal"] - ORIGIN)[:2].tolist(),
        "ended": bool(has_ended),
        "success": bool(info.get("is_success")),
    }
    print(json.dumps(reply), file=replies, flush=True)
