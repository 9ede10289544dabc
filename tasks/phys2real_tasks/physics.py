"""Friction that is the same in every direction, at the cost of MuJoCo's pyramid.

The pyramid touches Coulomb's cone only along a contact's two tangents, and Newton fixes those to the world's axes. So a
body that slides diagonally meets 30% less friction, and the force does not oppose its slip. With the first tangent
turned along the slip at every step, a sliding contact always meets the cone's own force.

MuJoCo's contacts also move apart as they slide, by friction times the slip, so a pushed object hops and the rod's grip
comes and goes. That lift is taken off what the solver aims for, as in de Saxcé's form of Coulomb's law.

What Isaac Lab leaves to Python, as Warp graphs: Newton's step on the CPU, and its work after a reset anywhere.
"""

from collections.abc import Callable
from typing import Any

import mujoco_warp
import warp as wp
from isaaclab_newton.physics import NewtonManager, NewtonMJWarpManager
from newton import BodyFlags, Contacts, Model, ModelFlags, State
from newton.solvers import SolverMuJoCo

from phys2real.core.plugins import describe
from phys2real.core.terminal import note

vec5 = wp.types.vector(5, float)
LEAST_SLIP = wp.constant(1.0e-6)
"""A contact that slips more slowly than this keeps its tangents [m/s]."""


@wp.kernel(enable_backward=False)
def _turn_tangents(
    count: wp.array[int],
    world: wp.array[int],
    geoms: wp.array[wp.vec2i],
    position: wp.array[wp.vec3],
    geom_body: wp.array[int],
    newton_body: wp.array2d[int],
    body_pose: wp.array[wp.transform],
    body_twist: wp.array[wp.spatial_vector],
    body_com: wp.array[wp.vec3],
    frame: wp.array[wp.mat33],
) -> None:
    contact = wp.tid()
    if contact >= count[0]:
        return
    velocity = wp.vec3()  # of the first body against the second
    for side in range(2):
        body = newton_body[world[contact], geom_body[geoms[contact][side]]]
        if body >= 0:
            arm = position[contact] - wp.transform_point(body_pose[body], body_com[body])
            twist = body_twist[body]
            velocity += float(1 - 2 * side) * (wp.spatial_top(twist) + wp.cross(wp.spatial_bottom(twist), arm))
    normal = frame[contact][0]
    slip = velocity - wp.dot(velocity, normal) * normal
    if wp.length(slip) > LEAST_SLIP:
        tangent = wp.normalize(slip)
        frame[contact] = wp.matrix_from_rows(normal, tangent, wp.cross(normal, tangent))


def turn_tangents_along_slip(solver: SolverMuJoCo, model: Model, state: State) -> None:
    """Change the frames of the contacts that the solver is about to resolve."""
    data = solver.mjw_data
    contacts = data.nacon, data.contact.worldid, data.contact.geom, data.contact.pos
    bodies = solver.mjw_model.geom_bodyid, solver.mjc_body_to_newton, state.body_q, state.body_qd, model.body_com
    wp.launch(_turn_tangents, data.naconmax, [*contacts, *bodies], [data.contact.frame], device=model.device)


@wp.kernel(enable_backward=False)
def _cancel_lift(
    count: wp.array[int],
    world: wp.array[int],
    dimensions: wp.array[int],
    rows: wp.array2d[int],
    solref: wp.array[wp.vec2],
    solimp: wp.array[vec5],
    timestep: wp.array[float],
    velocity: wp.array2d[float],
    acceleration: wp.array2d[float],
) -> None:
    contact = wp.tid()
    if contact >= count[0] or dimensions[contact] != 3 or rows[contact, 3] < 0 or solref[contact][0] <= 0.0:
        return
    # The pyramid's four edges move at the normal velocity, plus and minus friction times the slip along each tangent.
    edges = velocity[world[contact]]
    along = edges[rows[contact, 0]] - edges[rows[contact, 1]]
    across = edges[rows[contact, 2]] - edges[rows[contact, 3]]
    lift = 0.5 * wp.sqrt(along * along + across * across)
    damping = 2.0 / (solimp[contact][1] * wp.max(solref[contact][0], 2.0 * timestep[0]))
    for edge in range(4):
        acceleration[world[contact], rows[contact, edge]] -= damping * lift


def cancel_lift(model: mujoco_warp.Model, data: mujoco_warp.Data) -> None:
    """Change the accelerations that the solver is about to aim for. It is MuJoCo's control callback."""
    contact = data.contact
    contacts = data.nacon, contact.worldid, contact.dim, contact.efc_address, contact.solref, contact.solimp
    wp.launch(_cancel_lift, data.naconmax, [*contacts, model.opt.timestep, data.efc.vel], [data.efc.aref])


class GraphedResetSolver(SolverMuJoCo):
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


class RoundFrictionSolver(GraphedResetSolver):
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
