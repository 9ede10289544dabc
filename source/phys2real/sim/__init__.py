"""Simulation: the physics engines, the models of the tracker and the servo, and the closed loop that joins them.

- `rollout` is the loop of every simulated trial. It steps a `world.World` with the models in `sensors` and `servo`.
- `engines` opens a world, or a training environment, by the engine's name.
- `kernel` is the planar engine's physics. `mujoco_world` is the engine `mujoco`, with its scenes in `mjcf`.
- `environment` is the batched training environment, on the same sensor and servo models.
- `cuda_graphs`, `tracing`, `profiling` and `devices` make training fast on a GPU.
"""
