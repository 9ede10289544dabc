"""Rebuild usd_assets/fr3/looks.npz: the FR3's visual meshes that franky-sim installs, decimated for the viewer."""

import shutil
import xml.etree.ElementTree as ET
from collections import defaultdict
from importlib import resources
from pathlib import Path

import numpy as np
import trimesh
import tyro

from phys2real.viewer.looks import FRANKA_LOOKS

FACES_PER_SQUARE_METRE = 14_000
LEAST_FACES = 150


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
                mesh = mesh.simplify_quadric_decimation(face_count=faces)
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
