"""Our changes to Newton's MuJoCo Warp solver: isotropic friction, and graph capture where Isaac Lab has none.

MuJoCo's friction pyramid touches Coulomb's cone only along a contact's two tangents, and Newton aligns those with the
world's axes. A body that slides diagonally therefore meets 30% less friction, in a direction that does not oppose its
slip. We turn the first tangent along the slip at every step, so that a sliding contact gets the cone's exact force.
MuJoCo's elliptic cone takes four times as long, and was less accurate on the reference push.

MuJoCo's contacts also separate as they slide, at the friction coefficient times the slip velocity, so a pushed object
hops and the pusher's grip comes and goes. We subtract that lift from the solver's reference acceleration, as in de
Saxcé's form of Coulomb's law.

Newton gives a contact the larger of its two shapes' coefficients, so objects that share a table and a pusher cannot
each have their own. In trials, a `ContactTable` sets the friction of each pair of bodies, and notes which have touched.

Isaac Lab captures Newton's step as a graph only on CUDA. We also capture it on the CPU, and capture the work that
follows a reset on both.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mujoco_warp
import warp as wp
from isaaclab_newton.physics import NewtonManager, NewtonMJWarpManager
from newton import BodyFlags, Contacts, Model, ModelFlags, State
from newton.solvers import SolverMuJoCo

from phys2real.core.plugins import describe
from phys2real.core.terminal import note
from phys2real.geometry.arrays import Array

vec5 = wp.types.vector(5, float)
LEAST_SLIP = wp.constant(1.0e-6)
"""A contact that slips more slowly than this keeps its tangents [m/s]."""
LEAST_FRICTION = wp.constant(0.02)
"""A contact table's coefficients are raised to this. Without friction the pyramid is flat, and the solver diverges."""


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
    """Rotate the frame of each contact that the solver is about to resolve, so that its first tangent is the slip.

    Args:
        solver: The solver, whose contact frames are changed.
        model: Newton's model, for the bodies' centres of mass.
        state: The bodies' poses and velocities.
    """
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
    """Subtract each sliding contact's lift from its reference acceleration. This is MuJoCo's control callback."""
    contact = data.contact
    contacts = data.nacon, contact.worldid, contact.dim, contact.efc_address, contact.solref, contact.solimp
    wp.launch(_cancel_lift, data.naconmax, [*contacts, model.opt.timestep, data.efc.vel], [data.efc.aref])


class ContactTable(NamedTuple):
    """The friction between each two of the b bodies of an environment, and which have touched. Both are symmetric."""

    owners: wp.array[int]
    """For each of Newton's shapes, the index of its body in the tables."""
    friction: wp.array3d[float]
    """(n, b, b)"""
    touched: wp.array3d[int]
    """(n, b, b): the solver sets an entry to 1, and never clears it."""

    @classmethod
    def of(cls, owners: Sequence[int], friction: Array, device: str) -> "ContactTable":
        """The table on a device, with nothing touched.

        Args:
            owners: For each of Newton's shapes, the index of its body.
            friction: (n, b, b): the coefficients.
            device: The simulation's device.
        """
        touched = wp.zeros(friction.shape, int, device)
        return cls(wp.array(owners, int, device=device), wp.array(friction, float, device=device), touched)


@wp.kernel(enable_backward=False)
def _apply_contact_table(
    count: wp.array[int],
    world: wp.array[int],
    geoms: wp.array[wp.vec2i],
    distance: wp.array[float],
    geom_shape: wp.array2d[int],
    owners: wp.array[int],
    pair_friction: wp.array3d[float],
    touched: wp.array3d[int],
    friction: wp.array[vec5],
) -> None:
    contact = wp.tid()
    if contact >= count[0]:
        return
    env = world[contact]
    first = owners[geom_shape[env, geoms[contact][0]]]
    second = owners[geom_shape[env, geoms[contact][1]]]
    sliding = wp.max(pair_friction[env, first, second], LEAST_FRICTION)
    others = friction[contact]
    friction[contact] = vec5(sliding, sliding, others[2], others[3], others[4])
    if distance[contact] < 0.0:
        touched[env, first, second] = 1
        touched[env, second, first] = 1


class GraphedResetSolver(SolverMuJoCo):
    """Captures as one graph the 400 or so launches in which MuJoCo updates its constants after a change of mass."""

    _constants_graph: wp.Graph | None = None
    _has_tried_capture = False

    def notify_model_changed(self, flags: int) -> None:
        if flags & ModelFlags.BODY_PROPERTIES:  # a body may have become kinematic
            self._constants_graph = None
            self._has_tried_capture = False
        super().notify_model_changed(flags)

    def _set_const_0_with_physical_meaninertia(self) -> None:
        if self._constants_graph is not None:
            wp.capture_launch(self._constants_graph)
            return
        super()._set_const_0_with_physical_meaninertia()  # loads the kernels, which a capture cannot
        if self._has_tried_capture or self.use_mujoco_cpu:
            return
        self._has_tried_capture = True
        if not (
            self.model.body_flags.numpy() & BodyFlags.KINEMATIC
        ).any():  # kinematic bodies need more than the graph holds
            self._capture_constants()

    def _capture_constants(self) -> None:
        def set_constants() -> None:
            mujoco_warp.set_const_0(self.mjw_model, self.mjw_data)

        try:
            self._constants_graph = _captured(set_constants)
        except RuntimeError as error:
            note(f"Running Newton's resets eagerly, which is slower: their capture failed ({describe(error)}).")


class IsotropicFrictionSolver(GraphedResetSolver):
    """The solver whose friction does not depend on the direction of sliding."""

    contact_table: ContactTable | None = None

    def _convert_contacts_to_mjwarp(self, model: Model, state_in: State, contacts: Contacts) -> None:
        super()._convert_contacts_to_mjwarp(model, state_in, contacts)
        if self.contact_table is not None:
            data, contact = self.mjw_data, self.mjw_data.contact
            found = data.nacon, contact.worldid, contact.geom, contact.dist, self.mjc_geom_to_newton_shape
            wp.launch(_apply_contact_table, data.naconmax, [*found, *self.contact_table], [contact.friction])
        if self.mjw_model.opt.cone == mujoco_warp.ConeType.PYRAMIDAL:
            turn_tangents_along_slip(self, model, state_in)
            self.mjw_model.callback.control = cancel_lift


class NewtonCpuGraphManager(NewtonMJWarpManager):
    """Uses our solver, and captures its step as a graph on the CPU too.

    A step is about 200 small kernels, and launching them from Python takes as long as simulating 60 environments. The
    graph is stored where Isaac Lab stores its CUDA graph, so that it is discarded whenever that one would be.
    """

    @classmethod
    def use_contact_table(cls, table: ContactTable) -> None:
        """Take each contact's friction from this table, and note the touches in it. Call this before the first step."""
        cls._solver.contact_table = table

    @classmethod
    def _create_solver(cls, model: Model, solver_cfg: Any) -> SolverMuJoCo:
        options = cls._filter_solver_kwargs(SolverMuJoCo, solver_cfg)
        options.pop("ls_parallel", None)  # Newton warns of it
        return IsotropicFrictionSolver(model, **options)

    @classmethod
    def _simulate_physics_only(cls) -> None:
        if not wp.get_device().is_cpu:
            super()._simulate_physics_only()
        elif NewtonManager._graph is not None:
            wp.capture_launch(NewtonManager._graph)
        else:
            super()._simulate_physics_only()  # loads the kernels, which a capture cannot
            NewtonManager._graph = _captured(super()._simulate_physics_only)


def _captured(launches: Callable[[], None]) -> wp.Graph:
    """Capture the function's launches as a graph, on Warp's current device. The capture itself runs none of them."""
    if wp.get_device().is_cuda:
        return NewtonManager._capture_graph(launches)
    with wp.ScopedCapture() as capture:
        launches()
    return capture.graph
