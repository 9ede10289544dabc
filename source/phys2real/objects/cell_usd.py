"""The USD assets of the cell for Isaac Lab: the FR3 with its pusher, and the table."""

import math
from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import ArrayLike
from pxr import Gf, Usd, UsdGeom, UsdPhysics, UsdShade
from scipy.spatial.transform import Rotation

from phys2real.objects.fr3 import (
    FLANGE_OFFSET,
    JOINT_DAMPING,
    JOINT_STIFFNESS,
    JOINTS,
    LINKS,
    Joint,
    link_poses,
    pushing_posture,
)
from phys2real.objects.pusher import Pusher, PusherShape
from phys2real.objects.usd import add_box, add_material, define, make_collider, make_rigid, new_asset, place, quaternion

# One capsule per link, in its frame: both ends and the radius [m].
LINK_CAPSULES = (
    ((-0.04, 0.0, 0.085), (0.0, 0.0, 0.085), 0.08),
    ((0.0, 0.0, -0.14), (0.0, 0.0, 0.0), 0.06),
    ((0.0, 0.0, 0.0), (0.0, -0.17, 0.0), 0.06),
    ((0.0, 0.0, -0.12), (0.0825, 0.0, 0.0), 0.055),
    ((0.0, 0.0, 0.0), (-0.0825, 0.11, 0.0), 0.055),
    ((0.0, 0.0, -0.25), (0.0, 0.03, 0.0), 0.05),
    ((0.0, 0.0, 0.0), (0.088, 0.0, 0.0), 0.05),
    ((0.0, 0.0, 0.0), (0.0, 0.0, 0.063), 0.044),
)


def _add_capsule(parent: Usd.Prim, start: ArrayLike, end: ArrayLike, radius: float) -> UsdGeom.Capsule:
    span = np.subtract(end, start)
    capsule = define(UsdGeom.Capsule, parent, "capsule")
    capsule.CreateRadiusAttr(radius)
    capsule.CreateHeightAttr(round(float(np.linalg.norm(span)), 8))
    capsule.CreateDisplayColorAttr([(0.92, 0.92, 0.92)])
    place(capsule, np.add(start, span / 2), Rotation.align_vectors(span, (0, 0, 1))[0])
    return capsule


def _add_revolute(root: Usd.Prim, number: int, joint: Joint, parent: Usd.Prim, child: Usd.Prim) -> None:
    revolute = define(UsdPhysics.RevoluteJoint, root, f"fr3_joint{number}")
    revolute.CreateBody0Rel().SetTargets([parent.GetPath()])
    revolute.CreateBody1Rel().SetTargets([child.GetPath()])
    revolute.CreateLocalPos0Attr(Gf.Vec3f(*(np.round(joint.position, 8) + 0.0).tolist()))
    revolute.CreateLocalRot0Attr(quaternion(Rotation.from_quat(joint.quaternion, scalar_first=True)))
    revolute.CreateAxisAttr(UsdPhysics.Tokens.z)
    revolute.CreateLowerLimitAttr(math.degrees(joint.lower))
    revolute.CreateUpperLimitAttr(math.degrees(joint.upper))
    drive = UsdPhysics.DriveAPI.Apply(revolute.GetPrim(), "angular")
    drive.CreateMaxForceAttr(joint.torque)
    # Per degree. A drive without gains would be imported as no actuator at all.
    drive.CreateStiffnessAttr(math.radians(JOINT_STIFFNESS))
    drive.CreateDampingAttr(math.radians(JOINT_DAMPING))


def _make_pusher(body: Usd.Prim, shape: PusherShape, material: UsdShade.Material) -> None:
    """Give a body, whose frame is the tip's, the pusher's mass and a collider for each of its parts."""
    make_rigid(body, shape.mass, np.subtract(shape.com, (0.0, 0.0, shape.length)), np.diag(shape.moments_of_inertia))
    for part in shape.parts:
        if part.cylinder_radius is not None:
            collider = define(UsdGeom.Cylinder, body, part.name)
            collider.CreateRadiusAttr(part.cylinder_radius)
            collider.CreateHeightAttr(part.top - part.bottom)
            place(collider, (0.0, 0.0, -(part.top + part.bottom) / 2))
        else:
            hull = trimesh.convex.convex_hull(part.corners())
            collider = define(UsdGeom.Mesh, body, part.name)
            collider.CreatePointsAttr(hull.vertices.tolist())
            collider.CreateFaceVertexCountsAttr([3] * len(hull.faces))
            collider.CreateFaceVertexIndicesAttr(hull.faces.ravel().tolist())
            collider.CreateSubdivisionSchemeAttr(UsdGeom.Tokens.none)
            UsdPhysics.MeshCollisionAPI.Apply(collider.GetPrim()).CreateApproximationAttr(UsdPhysics.Tokens.convexHull)
        collider.CreateDisplayColorAttr([tuple(round(channel / 255, 2) for channel in part.colour)])
        make_collider(collider, material)


def write_franka_usd(path: Path, pusher: Pusher) -> None:
    """Write the arm. Its last body, `rod`, is the pusher. That body's frame is the flange's, moved to the tip."""
    with new_asset(path, "Franka") as root:
        UsdPhysics.ArticulationRootAPI.Apply(root)
        material = add_material(root, friction=0.5)
        poses = link_poses(pushing_posture((0.5, 0.0)))

        bodies = []
        for number, (link, pose, capsule) in enumerate(zip(LINKS, poses, LINK_CAPSULES, strict=True)):
            body = define(UsdGeom.Xform, root, f"fr3_link{number}")
            place(body, pose[:3, 3], Rotation.from_matrix(pose[:3, :3]))
            make_rigid(body.GetPrim(), link.mass, link.com, link.inertia)
            make_collider(_add_capsule(body.GetPrim(), *capsule), material)
            bodies.append(body.GetPrim())
        define(UsdPhysics.FixedJoint, root, "base_mount").CreateBody1Rel().SetTargets([bodies[0].GetPath()])
        for index, joint in enumerate(JOINTS):
            _add_revolute(root, index + 1, joint, bodies[index], bodies[index + 1])

        tip = (0.0, 0.0, FLANGE_OFFSET + pusher.length)
        rod = define(UsdGeom.Xform, root, "rod")
        place(rod, (poses[-1] @ (*tip, 1.0))[:3], Rotation.from_matrix(poses[-1][:3, :3]))
        _make_pusher(rod.GetPrim(), pusher.shape, material)
        mount = define(UsdPhysics.FixedJoint, root, "rod_mount")
        mount.CreateBody0Rel().SetTargets([bodies[-1].GetPath()])
        mount.CreateBody1Rel().SetTargets([rod.GetPath()])
        mount.CreateLocalPos0Attr(Gf.Vec3f(*tip))


def write_table_usd(path: Path) -> None:
    """Write a table whose top is z = 0 of the robot's base frame, and reaches well beyond the workspace."""
    with new_asset(path, "Table") as root:
        top = add_box(root, "top", centre=(0.45, 0.0, -0.025), size=(1.5, 2.3, 0.05), colour=(0.55, 0.58, 0.6))
        make_collider(top, add_material(root, friction=1.0))
