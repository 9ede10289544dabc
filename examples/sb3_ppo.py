"""Stable-Baselines3's PPO on the planar task. The one argument is the number of steps to learn for."""

import sys

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from phys2real.gym.sb3 import make_sb3_env

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
model = PPO(
    "MlpPolicy",
    make_sb3_env(512, object="tblock"),
    n_steps=24,
    batch_size=2048,
    n_epochs=4,
    learning_rate=1e-3,
    gamma=0.97,
    gae_lambda=0.9,
    policy_kwargs={"net_arch": [128, 128]},
    seed=0,
)


def report(when: str) -> None:
    unseen = make_sb3_env(256, object="tblock")
    unseen.seed(1)
    returns, _ = evaluate_policy(model, unseen, n_eval_episodes=256, return_episode_rewards=True)
    margin = 1.96 * np.std(returns) / np.sqrt(256)
    print(f"Mean return {when}: {np.mean(returns):.2f} ± {margin:.2f} (256 simulated episodes, 95%)")


report("before")
model.learn(steps, progress_bar=sys.stdout.isatty())
report("after")
