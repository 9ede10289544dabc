# Stable-Baselines3's PPO. It is given the group `policy` alone, so it learns what the `dr` baseline does.
seed: 42
policy: MlpPolicy
n_timesteps: 20000000
n_steps: 24
n_minibatches: 8
n_epochs: 3
learning_rate: 0.001
gamma: 0.97
gae_lambda: 0.9
ent_coef: 0.004
clip_range: 0.2
max_grad_norm: 1.0
policy_kwargs:
  activation_fn: nn.ReLU
  net_arch: [128, 128]
