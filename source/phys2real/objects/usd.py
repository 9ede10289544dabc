"""Authoring plain UsdPhysics files, which every Isaac Lab back end loads without downloads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import ArrayLike
from pxr import Gf, Sdf, Usd, UsdGeom, UsdPhysics, UsdShade
from scipy.spatial.transform import Rotation

from phys2real.core.files import write_whole
from phys2real.geometry.arrays import Vector3
from phys2real.objects.model import PushObject, rounded

FORMAT_VERSION = 1
PHYSX_CELL_SIZE = 0.05
"""The widest collider for PhysX [m].

PhysX applies friction at only two anchors on each collider, so a large one turns the wrong way under a push.
"""
PADDING_SIZE = 0.001
"""The side of the cubes that pad an object's colliders to a given number [m]."""
_OBJECT_COLOUR = (0.85, 0.45, 0.15)


@contextmanager
def new_asset(path: Path, root_name: str) -> Iterator[Usd.Prim]:
    """Yield the root prim of a stage in metres with z up, then write the stage as text."""
    stage = Usd.Stage.CreateInMemory()
    UsdGeom.SetStageUpAxis(stage, UsdGeom.Tokens.z)
    UsdGeom.SetStageMetersPerUnit(stage, 1.0)
    stage.GetRootLayer().customLayerData = {"format_version": FORMAT_VERSION}
    root = UsdGeom.Xform.Define(stage, f"/{root_name}").GetPrim()
    stage.SetDefaultPrim(root)
    yield root
    write_whole(path, stage.GetRootLayer().ExportToString().encode())


def define[Schema](kind: type[Schema], parent: Usd.Prim, name: str) -> Schema:
    """Add a child prim, and return it.

    Args:
        kind: The child's schema, such as `UsdGeom.Cube`.
        parent: The prim to add it under.
        name: The child's name.
    """
    return kind.Define(parent.GetStage(), parent.GetPath().AppendChild(name))  # type: ignore[attr-defined]


def quaternion(rotation: Rotation) -> Gf.Quatf:
    return Gf.Quatf(*rounded(rotation.as_quat(canonical=True, scalar_first=True), 8))


def place(prim: UsdGeom.Xformable, position: ArrayLike, rotation: Rotation | None = None) -> None:
    """Set a prim's pose in its parent's frame.

    Args:
        prim: The prim.
        position: (3,) [m].
        rotation: Its orientation. None is the identity.
    """
    prim.AddTranslateOp().Set(Gf.Vec3d(*rounded(position, 8)))
    prim.AddOrientOp().Set(quaternion(Rotation.identity() if rotation is None else rotation))


def make_rigid(prim: Usd.Prim, mass: float, com: ArrayLike, inertia: ArrayLike) -> None:
    """Make a prim a rigid body.

    Args:
        prim: The prim.
        mass: Its mass [kg].
        com: (3,): its centre of mass, in its own frame [m].
        inertia: (3, 3): its inertia tensor about `com`, in its own axes [kg m²].
    """
    moments, axes = np.linalg.eigh(np.asarray(inertia))
    axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])  # a rotation must be right-handed
    UsdPhysics.RigidBodyAPI.Apply(prim)
    properties = UsdPhysics.MassAPI.Apply(prim)
    properties.CreateMassAttr(mass)
    properties.CreateCenterOfMassAttr(Gf.Vec3f(*np.asarray(com).tolist()))
    properties.CreateDiagonalInertiaAttr(Gf.Vec3f(*moments.tolist()))
    properties.CreatePrincipalAxesAttr(quaternion(Rotation.from_matrix(axes)))


def add_material(root: Usd.Prim, friction: float) -> UsdShade.Material:
    """Add a material with one coefficient for static and dynamic friction, and no bounce."""
    material = define(UsdShade.Material, root, "material")
    physics = UsdPhysics.MaterialAPI.Apply(material.GetPrim())
    physics.CreateStaticFrictionAttr(friction)
    physics.CreateDynamicFrictionAttr(friction)
    physics.CreateRestitutionAttr(0.0)
    # PhysX would average a pair's coefficients; a product lets each pair be set exactly.
    material.GetPrim().AddAppliedSchema("PhysxMaterialAPI")
    material.GetPrim().CreateAttribute("physxMaterial:frictionCombineMode", Sdf.ValueTypeNames.Token).Set("multiply")
    return material


def make_collider(shape: UsdGeom.Gprim, material: UsdShade.Material) -> None:
    UsdPhysics.CollisionAPI.Apply(shape.GetPrim())
    UsdShade.MaterialBindingAPI.Apply(shape.GetPrim()).Bind(material, materialPurpose="physics")


def add_box(parent: Usd.Prim, name: str, centre: ArrayLike, size: ArrayLike, colour: Vector3) -> UsdGeom.Cube:
    """Add a box whose sides are along its parent's axes.

    Args:
        parent: The prim to add it under.
        name: The box's name.
        centre: (3,): its centre in the parent's frame [m].
        size: (3,): the lengths of its sides [m].
        colour: RGB, from 0 to 1.
    """
    box = define(UsdGeom.Cube, parent, name)
    box.CreateSizeAttr(1.0)
    box.CreateDisplayColorAttr([colour])
    place(box, centre)
    box.AddScaleOp().Set(Gf.Vec3f(*np.asarray(size).tolist()))
    return box


def _add_convex(parent: Usd.Prim, name: str, piece: trimesh.Trimesh) -> UsdGeom.Gprim:
    if np.isclose(piece.volume, piece.extents.prod(), rtol=1e-6, atol=0):
        return add_box(parent, name, piece.bounds.mean(axis=0), piece.extents, _OBJECT_COLOUR)
    return _add_hull(parent, name, piece)


def _add_hull(parent: Usd.Prim, name: str, piece: trimesh.Trimesh) -> UsdGeom.Mesh:
    mesh = define(UsdGeom.Mesh, parent, name)
    mesh.CreatePointsAttr(piece.vertices.tolist())
    mesh.CreateFaceVertexCountsAttr([3] * len(piece.faces))
    mesh.CreateFaceVertexIndicesAttr(piece.faces.ravel().tolist())
    mesh.CreateSubdivisionSchemeAttr(UsdGeom.Tokens.none)
    mesh.CreateDisplayColorAttr([_OBJECT_COLOUR])
    UsdPhysics.MeshCollisionAPI.Apply(mesh.GetPrim()).CreateApproximationAttr(UsdPhysics.Tokens.convexHull)
    return mesh


def _make_object(root: Usd.Prim, obj: PushObject) -> UsdShade.Material:
    """Make the prim the object's rigid body, and return the material for its colliders."""
    make_rigid(root, obj.mass, obj.centroid, obj.mass * np.array(obj.unit_inertia))
    return add_material(root, friction=0.5)


def write_object_usd(
    path: Path, obj: PushObject, pieces: Sequence[trimesh.Trimesh], cells: Sequence[trimesh.Trimesh]
) -> None:
    """Write an object's asset: a rigid body with two variants of `colliders`.

    Args:
        path: The file to write.
        obj: The object, which gives the mass properties.
        pieces: A few convex meshes, for Newton and MuJoCo.
        cells: Convex meshes of at most `PHYSX_CELL_SIZE`, for PhysX.
    """
    with new_asset(path, "Object") as root:
        material = _make_object(root, obj)
        variants = root.GetVariantSets().AddVariantSet("colliders")
        for variant, shapes in (("cells", cells), ("pieces", pieces)):
            variants.AddVariant(variant)
            variants.SetVariantSelection(variant)
            with variants.GetVariantEditContext():
                for index, shape in enumerate(shapes):
                    make_collider(_add_convex(root, f"collider_{index}", shape), material)


def write_padded_usd(path: Path, obj: PushObject, pieces: Sequence[trimesh.Trimesh], count: int) -> None:
    """Write an asset with a fixed number of mesh colliders, so that different objects can be batched in one scene.

    Args:
        path: The file to write.
        obj: The object, which gives the mass properties.
        pieces: Its convex colliders.
        count: The number of colliders. The rest are small cubes inside the largest piece, where nothing reaches them.
    """
    largest = max(pieces, key=lambda piece: piece.volume)
    cube = trimesh.creation.box((PADDING_SIZE,) * 3).apply_translation(largest.center_mass)
    with new_asset(path, "Object") as root:
        material = _make_object(root, obj)
        for index, shape in enumerate([*pieces, *[cube] * (count - len(pieces))]):
            make_collider(_add_hull(root, f"collider_{index}", shape), material)
