"""Find each mesh of some scenes in BOP's layout in every frame of each of them, with no first pose."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh
from scipy.spatial import KDTree

from phys2real.core.files import new_folder
from phys2real.geometry.arrays import Array
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.model import load_object
from phys2real.perception.depth.recordings import FrameFolder
from phys2real.perception.depth.replay import RecordingTracker
from phys2real.perception.depth.surface import SurfaceModel, require_mesh


class MeshInScene(NamedTuple):
    """One mesh in one scene."""

    scene: str
    mesh: str
    is_there: bool
    frames: int
    errors: list[float]
    """For each frame with a pose: its ADD-S [m], or NaN if the mesh is not there or its true pose is unknown."""


def add_s(mesh: trimesh.Trimesh, pose: Array, true_pose: Array) -> float:
    """The ADD-S error [m]: the mean distance from the mesh at its true pose to the mesh at the estimated pose.

    Args:
        mesh: The object.
        pose: Its estimated pose (4, 4).
        true_pose: Its true pose (4, 4).
    """
    points = trimesh.sample.sample_surface(mesh, 50_000, seed=0)[0]
    estimated = trimesh.transform_points(points, pose)
    return float(KDTree(estimated).query(trimesh.transform_points(points[:2000], true_pose))[0].mean())


def imported(mesh: Path, folder: Path) -> Path:
    """Import a mesh into `folder`, unless it is there already, and return the object's folder."""
    out = folder / mesh.stem
    if not out.exists():
        with new_folder(out) as scratch:
            import_mesh(mesh, scratch, mesh.stem, 0.3, keep_frame=True)
    return out


def outcomes(scenes: Path, folder: Path) -> Iterator[MeshInScene]:
    """Search every frame afresh for every mesh. A scene has meshes/, and may have truth.json."""
    mesh_files = sorted(scenes.glob("*/meshes/*.stl"))
    for mesh_file in mesh_files:
        object_folder = imported(mesh_file, folder)
        obj = load_object(object_folder)
        assert obj.source is not None
        mesh = trimesh.load_mesh(mesh_file)
        surface = SurfaceModel.of_mesh(require_mesh(object_folder), obj.outline)
        for scene in sorted({each.parents[1] for each in mesh_files}):
            truth_file = scene / "truth.json"
            truth = json.loads(truth_file.read_text()).get(mesh_file.stem) if truth_file.exists() else None
            tracked = [RecordingTracker(surface, None).follow(recorded) for recorded in FrameFolder(scene)]
            errors = [
                add_s(mesh, each.camera_from_object @ obj.source.transform, np.array(truth[index])) if truth else np.nan
                for index, each in enumerate(tracked)
                if each.camera_from_object is not None
            ]
            yield MeshInScene(scene.name, mesh_file.stem, scene == mesh_file.parents[1], len(tracked), errors)
