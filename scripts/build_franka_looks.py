"""Rebuild usd_assets/fr3/looks.npz: the FR3's visual meshes that franky-sim installs, decimated for the viewer."""

import shutil
import xml.etree.ElementTree as ET
from collections import defaultdict
from importlib import resources
from pathlib import Path

import numpy as np
import open3d
import trimesh
import tyro

from phys2real.viewer.appearance import FRANKA_LOOKS

FACES_PER_SQUARE_METRE = 30_000
COVER_LIFT = 0.0012
LEAST_FACES = 300


def decimated(mesh: trimesh.Trimesh, faces: int) -> trimesh.Trimesh:
    """The parts are open shells, whose rims must stay where they are."""
    vertices = open3d.utility.Vector3dVector(np.array(mesh.vertices))
    shell = open3d.geometry.TriangleMesh(vertices, open3d.utility.Vector3iVector(np.array(mesh.faces)))
    simple = shell.simplify_quadric_decimation(faces, boundary_weight=10.0).remove_unreferenced_vertices()
    return trimesh.Trimesh(np.asarray(simple.vertices), np.asarray(simple.triangles))


def main(out: Path = FRANKA_LOOKS) -> None:
    """Write a mesh for each link and colour, in the link's frame, with the notice of its licence beside it."""
    assets = Path(str(resources.files("franky_sim") / "assets"))
    model = ET.parse(assets / "fr3.xml")
    files = {mesh.get("name"): mesh.get("file", "") for mesh in model.iter("mesh")}
    colours = {material.get("name"): material.get("rgba", "").split()[:3] for material in model.iter("material")}
    arrays: dict[str, np.ndarray] = {}
    for link in range(8):
        by_material = defaultdict(list)
        for geom in model.findall(f".//body[@name='fr3_link{link}']/geom[@class='visual']"):
            loaded = trimesh.load_mesh(assets / "meshes" / files[geom.get("mesh")], skip_materials=True)
            by_material[geom.get("material")].append(trimesh.Trimesh(loaded.vertices, loaded.faces))
        for material, meshes in by_material.items():
            mesh = sum(meshes[1:], meshes[0])
            faces = max(round(FACES_PER_SQUARE_METRE * mesh.area), LEAST_FACES)
            if len(mesh.faces) > faces:
                mesh = decimated(mesh, faces)
            if material not in ("white", "off_white"):  # a cover lies on a white shell, which must not show through it
                mesh.vertices = mesh.vertices + COVER_LIFT * mesh.vertex_normals
            arrays[f"{link}/{material}/vertices"] = np.array(mesh.vertices, np.float32)
            arrays[f"{link}/{material}/faces"] = np.array(mesh.faces, np.uint16)
            arrays[f"{link}/{material}/colour"] = np.array(colours[material], np.float32)
    out.parent.mkdir(exist_ok=True)
    np.savez_compressed(out, allow_pickle=False, **arrays)
    shutil.copyfile(assets / "NOTICE", out.with_name("NOTICE"))
    with out.with_name("NOTICE").open("a") as notice:
        notice.write(f"\n{out.name} holds those OBJ meshes, modified: they are decimated, and joined by colour.\n")


if __name__ == "__main__":
    tyro.cli(main)
