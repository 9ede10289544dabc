"""The observation terms of the paper's preset, and the privileged terms that both presets give the critic.

A term is a function of the scene and the state that returns features (n,) or (n, k). Vectors are in the object's frame.
Every feature is scaled by hand to about one, because rsl-rl's normaliser adds 0.01 to each standard deviation, which
would flatten anything that varies by millimetres.

To add an observation, write its function here, and list its name in a preset in `task/presets.py`.
"""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor

from phys2real.geometry.arrays import columns
from phys2real.geometry.poses import cross, dot, limit_length
from phys2real.task.scene import Scene
from phys2real.task.state import State

COM_SCALE = 0.05
"""The unit in which networks take and return a centre of mass (CoM) [m]."""


@runtime_checkable
class HasMirrorSigns(Protocol):
    """A term's function that `mirrored` has decorated."""

    mirror_signs: tuple[int, ...]


def mirrored[Function: Callable[..., Tensor]](*signs: int) -> Callable[[Function], Function]:
    """Declare the sign, 1 or -1, that each of a term's features takes when the scene is reflected.

    The reflection turns x into -x in the object's frame. A term without this decorator is assumed not to change. The
    networks are told whether they see a reflection, so a missing or wrong sign only slows learning.
    """

    def declare(function: Function) -> Function:
        function.mirror_signs = signs  # type: ignore[attr-defined]
        return function

    return declare


def _radial_position(scene: Scene, reach: Tensor) -> Tensor:
    """A distance from the base, as -1 at the workspace's inner circle and 1 at its outer."""
    inner, outer, _ = scene.workspace.unbind(-1)
    return (2 * reach - (outer + inner)) / (outer - inner)


@mirrored(-1, 1, -1)
def turn_to_goal(scene: Scene, state: State) -> Tensor:
    """The sine and cosine of the remaining turn, and the same turn at a fine scale."""
    return columns(state.turn.sin(), state.turn.cos(), (state.turn / 0.25).tanh())


def rod_gap(scene: Scene, state: State) -> Tensor:
    """The gap between the pusher and the outline, at two scales."""
    return columns(state.gap.clamp(max=0.15) / 0.05, (state.gap / 0.01).tanh())


def reaches(scene: Scene, state: State) -> Tensor:
    """Where the pusher and the object are between the workspace's inner and outer circles."""
    return columns(_radial_position(scene, state.rod_reach), _radial_position(scene, state.object_reach))


@mirrored(-1)
def rod_bearing(scene: Scene, state: State) -> Tensor:
    """The sine of the pusher's angle about the robot's base."""
    return state.rod[:, 1] / state.rod_reach


def rod_at_edge(scene: Scene, state: State) -> Tensor:
    """The pusher's nearness to the workspace's inner and outer circles: one at the circle, decaying over 4 cm."""
    inner, outer, _ = scene.workspace.unbind(-1)
    return (columns(inner - state.rod_reach, state.rod_reach - outer) / 0.04).exp()


def object_room(scene: Scene, state: State) -> Tensor:
    """The room between the object and the workspace's inner and outer circle."""
    return (state.room / 0.08).tanh()


def goal_distance(scene: Scene, state: State) -> Tensor:
    """The distance to the goal, saturating at about 3 cm."""
    return (state.goal_distance / 0.03).tanh()


@mirrored(-1, 1)
def rod_position(scene: Scene, state: State) -> Tensor:
    """The pusher's position in radii of gyration, up to five. Its x decides whether the networks reflect the scene."""
    return limit_length(state.rod_in_object / scene.gyration_radius[:, None], 5.0)


@mirrored(-1, 1)
def contact_normal(scene: Scene, state: State) -> Tensor:
    """The outline's outward normal at its point nearest the pusher."""
    return state.normal


@mirrored(-1, 1)
def goal_far(scene: Scene, state: State) -> Tensor:
    """The goal's position, up to 50 cm away."""
    return limit_length(state.goal_in_object / 0.2, 2.5)


@mirrored(-1, 1)
def goal_near(scene: Scene, state: State) -> Tensor:
    """The goal's position within 3 cm, and its direction beyond that."""
    return limit_length(state.goal_in_object / 0.03, 1.0)


@mirrored(-1, 1)
def base_direction(scene: Scene, state: State) -> Tensor:
    """The unit vector towards the robot's base."""
    return state.base_in_object / state.object_reach[:, None]


@mirrored(-1, 1)
def unfinished_move(scene: Scene, state: State) -> Tensor:
    """The vector from the pusher to its last target, in quarters of a step."""
    move = state.in_object(state.frame.last_target - state.rod)
    return limit_length(move / (state.settings.max_step / 4), 4.0)


@mirrored(1, -1, -1)
def push_effect(scene: Scene, state: State) -> Tensor:
    """How a push here would move the object towards the goal, turn it, and move it sideways."""
    heading = limit_length(state.goal_in_object / 0.05, 1.0)
    lever = cross(state.rod_in_object, state.normal) / scene.gyration_radius
    return columns(dot(state.normal, heading), lever, cross(state.normal, heading))


def turn_size(scene: Scene, state: State) -> Tensor:
    """The size of the remaining turn, saturating at about 15°."""
    return (state.goal_angle / 0.25).tanh()


@mirrored(-1, 1)
def com(scene: Scene, state: State) -> Tensor:
    """The CoM that the teacher is given."""
    return state.com / COM_SCALE


@mirrored(-1, 1)
def true_com(scene: Scene, state: State) -> Tensor:
    """The true CoM, for the critic and as the adaptation ensemble's label."""
    return state.truth.conditions.com / COM_SCALE


def true_contact(scene: Scene, state: State) -> Tensor:
    """For the critic: the limit surface's radius, and the pusher's and the table's friction."""
    conditions = state.truth.conditions
    spread = conditions.support_radius / scene.gyration_radius
    return columns(spread - 1.0, conditions.rod_friction - 0.5, conditions.table_friction - 0.5)


def true_response(scene: Scene, state: State) -> Tensor:
    """For the critic: the arm's latency plus its lag."""
    conditions = state.truth.conditions
    return (conditions.command_latency + conditions.tracking_lag) / 0.1


def true_error(scene: Scene, state: State) -> Tensor:
    """For the critic: the true distance and angle to the goal."""
    return columns(state.truth.goal_distance / 0.03, state.truth.goal_angle / 0.35).tanh()
