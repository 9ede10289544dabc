"""Print gym-pusht's simulated seconds per CPU-second. It runs in gym-pusht's own environment."""

import time

import gymnasium

STEPS = 3000

env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state", disable_env_checker=True)
env.reset(seed=0)
env.action_space.seed(0)
actions = [env.action_space.sample() for _ in range(STEPS)]
start = time.process_time()
for action in actions:
    _, _, succeeded, timed_out, _ = env.step(action)
    if succeeded or timed_out:
        env.reset()
cpu_seconds = time.process_time() - start
simulated_seconds = STEPS / env.metadata["render_fps"]  # it is controlled at its frame rate
print(simulated_seconds / cpu_seconds)
