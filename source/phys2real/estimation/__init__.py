"""Estimating an object's centre of mass (CoM), and identifying the rest of the system, from pushes.

- `pushes` cuts a log, or a running trial, into the measurements that everything else here uses.
- `push_model` is the measurement model: the unknown parameters, their prior, and the motion that they predict.
- `gaussian_sum` is the inference, and `filter` is its interface: the belief about the CoM.
- `identification` runs that filter over logs, and `weighing` finds mass times friction from a logged force.
- `prior` and `vision` supply the prior. `push_map` shows what a belief implies.
- `system_id` compares logs with the simulator (`diagnose`) and fits a digital twin to them (`fit`).
"""
