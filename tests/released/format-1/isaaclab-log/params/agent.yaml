seed: 42
device: cpu
num_steps_per_env: 4
init_at_random_ep_len: true
max_iterations: 1
empirical_normalization: {}
obs_groups:
  actor:
  - policy
  - com
  critic:
  - policy
  - true_com
  - privileged
clip_actions: null
check_for_nan: true
save_interval: 25
experiment_name: phys2real_tblock_teacher
run_name: ''
logger: tensorboard
neptune_project: isaaclab
wandb_project: isaaclab
resume: false
load_run: .*
load_checkpoint: model_.*.pt
class_name: OnPolicyRunner
actor:
  class_name: phys2real.learning.mirror:MirrorModel
  hidden_dims:
  - 128
  - 128
  activation: relu
  obs_normalization: false
  distribution_cfg:
    class_name: GaussianDistribution
    init_std: 0.9
    std_type: log
    std_range: !!python/tuple
    - 0.03
    - 1.0
critic:
  class_name: phys2real.learning.mirror:MirrorModel
  hidden_dims:
  - 128
  - 128
  activation: relu
  obs_normalization: false
  distribution_cfg: null
algorithm:
  class_name: phys2real.learning.ppo:MuonPPO
  num_learning_epochs: 1
  num_mini_batches: 12
  learning_rate: 0.008
  final_learning_rate: 0.0023
  decay_iterations: 180
  entropy_coef: 0.008
  gamma: 0.98
  lam: 0.9
  clip_param: 0.2
  max_grad_norm: 1.0
torch_compile_mode: null
policy: {}
