"""The FR3's kinematics, limits and inertias, as Franka Robotics publishes them in franka_description.

MuJoCo computes the forward kinematics and the Jacobian. It is imported at their first use, because training and Isaac
Lab's configs need only the constants and the inverse kinematics, which is closed-form, batched and runs in torch too.
"""

import math
import threading
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from phys2real.geometry.arrays import AnyArray, as_array, library
from phys2real.geometry.boxes import Box, posture_of
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher

FLANGE_OFFSET = 0.107
"""The distance from link 7 to the flange, along its z [m]."""
WRIST_SPAN = (0.24, 0.705)
"""The distances from shoulder to wrist that suit hardware [m]. Nearer, the elbow meets the speed limit that the arm
lowers towards its joint limit; farther, it is almost straight and has to turn fast."""
BLIND_SINGULAR_VALUE = 0.08
"""The arm reports exactly zero force while its Jacobian's smallest singular value is under this. libfranka documents
the zero but not the threshold, which a user measured on two Pandas."""
LEAST_SINGULAR_VALUE = 0.085
"""No planned posture is nearer to a singularity. At full reach, the difference is about 5 mm."""
JOINT_STIFFNESS = 4000.0
JOINT_DAMPING = 200.0
"""The gains of the simulated joint drives [N m/rad, N m s/rad]."""
_USUAL_LENGTH = Pusher().length
_USUAL_FLANGE_HEIGHT = TIP_CLEARANCE + _USUAL_LENGTH


class Joint(NamedTuple):
    """Modified Denavit-Hartenberg parameters [m, rad] and limits [rad, rad/s, N m]."""

    a: float
    d: float
    alpha: float
    lower: float
    upper: float
    speed: float
    torque: float

    @property
    def position(self) -> tuple[float, float, float]:
        """The joint's origin in the parent link's frame [m]."""
        return self.a, -self.d * math.sin(self.alpha), self.d * math.cos(self.alpha)

    @property
    def quaternion(self) -> tuple[float, float, float, float]:
        """The orientation (w, x, y, z) of the joint's frame at angle zero, in the parent link's frame."""
        return math.cos(self.alpha / 2), math.sin(self.alpha / 2), 0.0, 0.0


class Link(NamedTuple):
    """A link's mass [kg], and its centre of mass [m] and inertia in its own frame."""

    mass: float
    com: tuple[float, float, float]
    moments: tuple[float, float, float, float, float, float]
    """xx, xy, xz, yy, yz, zz about the CoM [kg m²]."""

    @property
    def inertia(self) -> NDArray[np.float64]:
        xx, xy, xz, yy, yz, zz = self.moments
        return np.array([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])


_QUARTER = math.pi / 2
JOINTS = (
    Joint(0.0, 0.333, 0.0, -2.7437, 2.7437, 2.62, 87.0),
    Joint(0.0, 0.0, -_QUARTER, -1.7837, 1.7837, 2.62, 87.0),
    Joint(0.0, 0.316, _QUARTER, -2.9007, 2.9007, 2.62, 87.0),
    Joint(0.0825, 0.0, _QUARTER, -3.0421, -0.1518, 2.62, 87.0),
    Joint(-0.0825, 0.384, -_QUARTER, -2.8065, 2.8065, 5.26, 12.0),
    Joint(0.0, 0.0, _QUARTER, 0.5445, 4.5169, 4.18, 12.0),
    Joint(0.088, 0.0, _QUARTER, -3.0159, 3.0159, 5.26, 12.0),
)
LINKS = (
    Link(2.3966, (-0.0172, 0.0004, 0.0745), (9.0e-3, 0.0, 2.0e-3, 1.15e-2, 0.0, 8.5e-3)),
    Link(2.92747, (0.0, -0.018125, -0.038604), (2.39273e-2, 1.332e-5, -1.1405e-4, 2.24822e-2, -1.995e-3, 6.3501e-3)),
    Link(2.93554, (0.003183, -0.074322, 0.008815), (4.1939e-2, 2.026e-4, 4.0778e-3, 2.5145e-2, -4.2252e-3, 6.1702e-2)),
    Link(2.2449, (0.040702, -0.00482, -0.028973), (2.4101e-2, 2.4047e-3, -2.8563e-3, 1.9741e-2, -2.1042e-3, 1.9044e-2)),
    Link(2.6156, (-0.04591, 0.063049, -0.008519), (3.453e-2, 1.32255e-2, 1.01514e-2, 2.8882e-2, -9.763e-4, 4.1255e-2)),
    Link(2.32712, (-0.001604, 0.029254, -0.097297), (5.161e-2, -5.7152e-3, -3.567e-3, 4.7877e-2, 1.0674e-2, 1.6424e-2)),
    Link(1.81704, (0.059713, -0.041029, -0.010169), (5.4123e-3, 6.1935e-3, 1.4219e-3, 1.4058e-2, -1.314e-3, 1.6081e-2)),
    Link(0.62714, (0.004523, 0.008626, -0.016163), (2.1092e-4, -2.4333e-5, 4.5645e-5, 1.7719e-4, 8.7441e-5, 5.9932e-5)),
)
LINK_BOXES = (
    ((-0.153, -0.094, 0.0), (0.070, 0.094, 0.140)),
    ((-0.055, -0.130, -0.192), (0.055, 0.055, 0.055)),
    ((-0.055, -0.194, -0.055), (0.056, 0.056, 0.129)),
    ((-0.056, -0.055, -0.123), (0.138, 0.112, 0.054)),
    ((-0.138, -0.055, -0.055), (0.055, 0.124, 0.110)),
    ((-0.055, -0.054, -0.259), (0.055, 0.132, 0.052)),
    ((-0.048, -0.051, -0.046), (0.132, 0.081, 0.056)),
    ((-0.044, -0.044, 0.045), (0.081, 0.081, FLANGE_OFFSET)),
)
"""The lower and upper corner of each link's bounding box in the link's frame [m], from franka_description's meshes."""
_BOX_CENTRES, _BOX_SIZES = np.mean(LINK_BOXES, axis=1), np.ptp(LINK_BOXES, axis=1)


def comfortable_reach(lowest: float, highest: float, length: float = _USUAL_LENGTH) -> tuple[float, float]:
    """The least and the greatest distance from the base [m] at which the arm can hold a pusher upright.

    Between them the elbow is neither folded nor straight, and the arm is far enough from a singularity to estimate the
    force on the pusher.

    Args:
        lowest: The lowest z of the flange at which that must hold [m].
        highest: The highest z of the flange at which that must hold [m].
        length: The pusher's length [m].
    """
    heights = np.array([lowest, highest]) + FLANGE_OFFSET - JOINTS[0].d
    nearest = abs(float(np.clip(0.0, *heights)))
    farthest = float(np.abs(heights).max())
    inner, outer = (
        JOINTS[6].a + math.sqrt(max(span**2 - height**2, 0.0))
        for span, height in zip(WRIST_SPAN, (nearest, farthest), strict=True)
    )

    def is_near_singular(reach: float) -> bool:
        postures = (pushing_posture(np.array([reach, 0.0]), height) for height in (lowest, highest))
        return any(smallest_singular_value(posture, length) < LEAST_SINGULAR_VALUE for posture in postures)

    while outer > inner and is_near_singular(outer):
        outer -= 0.001
    return inner, outer


def link_poses(joint_angles: ArrayLike) -> NDArray[np.float64]:
    """The poses (8, 4, 4) of links 0 to 7 in the base frame, at these joint angles (7,) [rad]."""
    import mujoco

    model, data = _kinematic_chain(threading.get_ident())
    data.qpos[:] = joint_angles
    mujoco.mj_kinematics(model, data)
    poses = np.tile(np.eye(4), (len(LINKS), 1, 1))
    poses[:, :3, :3] = data.xmat.reshape(-1, 3, 3)
    poses[:, :3, 3] = data.xpos
    return poses


def link_boxes(joint_angles: ArrayLike) -> list[Box]:
    """The bounding boxes of links 0 to 7 in the base frame, at these joint angles (7,) [rad]."""
    poses = link_poses(joint_angles)
    centres = (poses[:, :3, :3] @ _BOX_CENTRES[..., None])[..., 0] + poses[:, :3, 3]
    return list(map(Box, centres, _BOX_SIZES, poses[:, :3, :3]))


def fr3_posture(joint_angles: ArrayLike, length: float) -> NDArray[np.float64]:
    """The posture, as `posture_of` gives it, at these joint angles (7,) and with a pusher of this length [m]."""
    robot_from_tip = link_poses(joint_angles)[-1].copy()
    robot_from_tip[:3, 3] += (FLANGE_OFFSET + length) * robot_from_tip[:3, 2]
    return np.asarray(posture_of(robot_from_tip, link_boxes(joint_angles)), dtype=np.float64)


def smallest_singular_value(joint_angles: ArrayLike, length: float) -> float:
    """The least singular value of the Jacobian (6, 7) of a tip `length` [m] beyond the flange. 0 at a singularity."""
    import mujoco

    tip = link_poses(joint_angles)[-1, :3] @ (0.0, 0.0, FLANGE_OFFSET + length, 1.0)
    model, data = _kinematic_chain(threading.get_ident())
    mujoco.mj_comPos(model, data)
    jacobian = np.zeros((6, len(JOINTS)))
    mujoco.mj_jac(model, data, jacobian[:3], jacobian[3:], tip, len(JOINTS))
    return float(np.linalg.svd(jacobian, compute_uv=False)[-1])


@lru_cache(maxsize=8)
def _kinematic_chain(thread: int) -> tuple[Any, Any]:
    """MuJoCo's model and data for the arm, with link 0 as the world. Each thread has its own, since calls change it."""
    import mujoco

    spec = mujoco.MjSpec()
    spec.memory = 2**16
    body = spec.worldbody
    for joint in JOINTS:
        # MuJoCo demands an inertia, which plays no part in the kinematics.
        body = body.add_body(pos=joint.position, quat=joint.quaternion, mass=1.0, inertia=(1.0, 1.0, 1.0))
        body.add_joint(axis=(0.0, 0.0, 1.0))
    model = spec.compile()
    return model, mujoco.MjData(model)


def pushing_posture(pusher_xy: AnyArray, flange_height: float | AnyArray = _USUAL_FLANGE_HEIGHT) -> AnyArray:
    """Inverse kinematics: the joint angles (..., 7) that hold the pusher upright over `pusher_xy` (..., 2) [m].

    The flange is at z = `flange_height` [m], with its x axis along the base's. With joints 3 and 5 at zero the arm is
    two links in a vertical plane, which the law of cosines solves. The input may be NumPy or torch.
    """
    xp = library(pusher_xy)
    x, y = xp.moveaxis(as_array(pusher_xy), -1, 0)
    zero = 0.0 * x
    upper_arm = math.hypot(JOINTS[2].d, JOINTS[3].a)
    forearm = math.hypot(JOINTS[4].d, JOINTS[4].a)
    upper_arm_bend = math.atan2(JOINTS[3].a, JOINTS[2].d)
    forearm_bend = math.atan2(-JOINTS[4].a, JOINTS[4].d)

    wrist_out = xp.hypot(x, y) - JOINTS[6].a
    wrist_up = zero + flange_height + FLANGE_OFFSET - JOINTS[0].d
    elbow = xp.arccos((wrist_out**2 + wrist_up**2 - upper_arm**2 - forearm**2) / (2 * upper_arm * forearm))
    lean = xp.arctan2(wrist_out, wrist_up) - xp.arctan2(forearm * xp.sin(elbow), upper_arm + forearm * xp.cos(elbow))

    bearing = xp.arctan2(y, x)
    shoulder = lean - upper_arm_bend
    elbow_joint = -(elbow + upper_arm_bend + forearm_bend)
    return xp.stack([bearing, shoulder, zero, elbow_joint, zero, shoulder - elbow_joint, bearing], -1)
