"""What Isaac Lab leaves to Python, as Warp graphs: Newton's step on the CPU, and its work after a reset anywhere."""

from collections.abc import Callable
from typing import Any

import mujoco_warp
import warp as wp
from isaaclab_newton.physics import NewtonManager, NewtonMJWarpManager
from newton import BodyFlags, Contacts, Model, ModelFlags, State
from newton.solvers import SolverMuJoCo

from phys2real.core.plugins import describe
from phys2real.core.terminal import note
from phys2real_tasks.friction_cone import cancel_lift, turn_tangents_along_slip


class RecordingSolver(SolverMuJoCo):
    """New masses change the constants that MuJoCo derives from them, which takes it some 400 launches to work out."""

    _constants_graph: wp.Graph | None = None
    _has_tried_recording = False

    def notify_model_changed(self, flags: int) -> None:
        if flags & ModelFlags.BODY_PROPERTIES:  # a body may have become kinematic
            self._constants_graph = None
            self._has_tried_recording = False
        super().notify_model_changed(flags)

    def _set_const_0_with_physical_meaninertia(self) -> None:
        if self._constants_graph is not None:
            wp.capture_launch(self._constants_graph)
            return
        super()._set_const_0_with_physical_meaninertia()  # loads the kernels, which a recording cannot
        if self._has_tried_recording or self.use_mujoco_cpu:
            return
        self._has_tried_recording = True
        if not (self.model.body_flags.numpy() & BodyFlags.KINEMATIC).any():  # with those, Newton does more
            self._record_constants()

    def _record_constants(self) -> None:
        def set_constants() -> None:
            mujoco_warp.set_const_0(self.mjw_model, self.mjw_data)

        try:
            self._constants_graph = _recorded(set_constants)
        except RuntimeError as error:
            note(f"Running Newton's resets eagerly, which is slower: they could not be recorded ({describe(error)}).")


class RoundFrictionSolver(RecordingSolver):
    """Its friction does not depend on the direction of sliding. MuJoCo's elliptic cone takes four times as long."""

    def _convert_contacts_to_mjwarp(self, model: Model, state_in: State, contacts: Contacts) -> None:
        super()._convert_contacts_to_mjwarp(model, state_in, contacts)
        if self.mjw_model.opt.cone == mujoco_warp.ConeType.PYRAMIDAL:
            turn_tangents_along_slip(self, model, state_in)
            self.mjw_model.callback.control = cancel_lift


class NewtonCpuGraphManager(NewtonMJWarpManager):
    """A step is some 200 small kernels, and launching them from Python takes as long as 60 environments do.

    The graph is kept where Isaac Lab keeps CUDA's, so that it is dropped whenever that one would be.
    """

    @classmethod
    def _create_solver(cls, model: Model, solver_cfg: Any) -> SolverMuJoCo:
        options = cls._filter_solver_kwargs(SolverMuJoCo, solver_cfg)
        options.pop("ls_parallel", None)  # Newton warns of it
        return RoundFrictionSolver(model, **options)

    @classmethod
    def _simulate_physics_only(cls) -> None:
        if not wp.get_device().is_cpu:
            super()._simulate_physics_only()
        elif NewtonManager._graph is not None:
            wp.capture_launch(NewtonManager._graph)
        else:
            super()._simulate_physics_only()  # loads the kernels, which a recording cannot
            NewtonManager._graph = _recorded(super()._simulate_physics_only)


def _recorded(launches: Callable[[], None]) -> wp.Graph:
    """A graph of the function's launches, on Warp's current device. Recording them runs none."""
    if wp.get_device().is_cuda:
        return NewtonManager._capture_graph(launches)
    with wp.ScopedCapture() as recording:
        launches()
    return recording.graph
