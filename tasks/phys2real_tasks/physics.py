"""Newton's step as a recorded graph on the CPU too. Isaac Lab records one only on CUDA."""

import warp as wp
from isaaclab_newton.physics import NewtonManager, NewtonMJWarpManager


class NewtonCpuGraphManager(NewtonMJWarpManager):
    """A step is some 200 small kernels, and launching them from Python takes as long as 60 environments do.

    The graph is kept where Isaac Lab keeps CUDA's, so that it is dropped whenever that one would be.
    """

    @classmethod
    def _simulate_physics_only(cls) -> None:
        if not wp.get_device().is_cpu:
            super()._simulate_physics_only()
        elif NewtonManager._graph is not None:
            wp.capture_launch(NewtonManager._graph)
        else:
            super()._simulate_physics_only()  # loads the kernels, which a recording cannot
            with wp.ScopedCapture() as recording:
                super()._simulate_physics_only()
            NewtonManager._graph = recording.graph
