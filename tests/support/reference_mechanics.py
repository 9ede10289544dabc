"""The kernel's mechanics, written plainly and solved to convergence. Tests hold the kernel to it.

Of all the motions that move the point of contact equally far along a force, that force makes the one for which the
table takes the least power.
"""

import itertools

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import null_space
from scipy.optimize import minimize

from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import cross, moved, rotate, to_object_frame

STEP = 0.0005
"""The rod moves in steps of this length [m]."""


def _friction_power(twist: Array, feet: Array) -> tuple[float, Array]:
    """The power of a twist (3,), and its gradient, which is the wrench that it takes. Lengths are in support radii."""
    x, y, radius, load = feet.T
    vx, vy, spin = twist
    slip_x = vx - spin * y
    slip_y = vy + spin * x
    speed = np.sqrt(slip_x**2 + slip_y**2 + (spin * radius) ** 2)
    torques = x * slip_y - y * slip_x + spin * radius**2
    return load @ speed, np.array([slip_x, slip_y, torques]) @ (load / speed)


def _easiest_twist(feet: Array, rows: Array, values: Array) -> Array:
    """The twist (3,) of least power among those with `rows @ twist == values`."""
    size = np.linalg.norm(values)
    particular = np.linalg.pinv(rows) @ values / size
    free = null_space(rows)

    def power(amounts: Array) -> tuple[float, Array]:
        total, wrench = _friction_power(particular + free @ amounts, feet)
        return total, wrench @ free

    return size * (particular + free @ minimize(power, np.zeros(free.shape[1]), jac=True, tol=1e-9).x)


def contact_twist(feet: Array, contact: Array, normal: Array, move: Array, friction: float) -> Array:
    """The twist (3,) at the centre of friction, as a rod at `contact` (2,) makes a small `move` (2,) into the object.

    `normal` (2,) points inwards. Lengths are in support radii, from the centre of friction.
    """
    x, y = contact
    contact_velocity = np.array([[1.0, 0.0, -y], [0.0, 1.0, x]])
    sticking = _easiest_twist(feet, contact_velocity, move)
    force = _friction_power(sticking, feet)[1][:2]
    if abs(cross(normal, force)) <= friction * (normal @ force):
        return sticking
    cone_edge = rotate(normal, np.sign(cross(normal, force)) * np.arctan(friction))
    sliding = _easiest_twist(feet, (cone_edge @ contact_velocity)[None], np.ones(1))
    return sliding * (normal @ move) / (normal @ contact_velocity @ sliding)


def push_plainly(
    outline: ArrayLike,
    pusher_radius: float,
    path: Array,
    com: Array,
    support_radius: float,
    feet: Array,
    friction: float,
) -> Array:
    """The pose (3,) of one object that starts at the origin, after a rod has moved along `path` (waypoints, 2)."""
    pose = np.zeros(3)
    for start, end in itertools.pairwise(path):
        steps = int(np.linalg.norm(end - start) / STEP) + 1
        for rod_on_table in np.linspace(start, end, steps + 1)[1:]:
            rod = to_object_frame(rod_on_table, pose)
            distance, outward = signed_distance(outline, rod)
            if distance >= pusher_radius:
                continue
            advance = rotate((end - start) / steps, -pose[2])
            drag = advance - outward * (advance @ outward)
            move = drag - outward * (pusher_radius - distance)
            contact = rod - distance * outward - com
            *shift, turn = contact_twist(feet, contact / support_radius, -outward, move / support_radius, friction)
            pose = moved(pose, np.array([*(com + support_radius * np.array(shift) - rotate(com, turn)), turn]))
    return pose
