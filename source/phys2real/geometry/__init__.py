"""Geometry, with no knowledge of the task.

- `poses`, `offsets`, `outlines`, `obstacles` and `workspaces` work in the table's plane, on NumPy arrays and torch
  tensors alike (`arrays`).
- `lanes` holds what the Warp kernels share to do the same on thousands of environments.
- `transforms`, `vision` and `raycasting` work in 3D, on NumPy arrays.
"""
