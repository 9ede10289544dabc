"""Serve gym-pusht, as it comes, over standard input and output. It runs in gym-pusht's own environment.

A request is a line of JSON: a seed, which begins an episode, or a list of actions. The reply is the state after it.
"""

import json
import sys

import gymnasium
import numpy as np

replies = sys.stdout
sys.stdout = sys.stderr  # pygame greets whoever imports it
env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state", disable_env_checker=True)
for line in sys.stdin:
    request = json.loads(line)
    if isinstance(request, int):
        state, info = env.reset(seed=request)
        steps = 0
        has_ended = False
    else:
        for action in request:
            state, _, succeeded, timed_out, info = env.step(np.array(action))
            steps += 1
            if has_ended := bool(succeeded or timed_out):
                break
    reply = {"state": state.tolist(), "steps": steps, "ended": has_ended, "success": bool(info["is_success"])}
    print(json.dumps(reply), file=replies, flush=True)
