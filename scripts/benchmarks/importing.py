"""Measure how the time and memory of `phys2real import` grow with a mesh's faces."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import trimesh
import tyro

from phys2real.objects.importing.pipeline import read_mesh
from phys2real.objects.model import Unit


def _import_cost(mesh: trimesh.Trimesh, units: Unit) -> tuple[float, float]:
    """The CPU time [s] and the peak memory [GB] of importing the mesh from an OBJ file, in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mesh.obj")
        mesh.export(path)
        options = ["--mass", "1", "--units", units, "--out", f"{folder}/object"]
        command = [str(Path(sys.executable).with_name("phys2real")), "import", str(path), *options]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(1)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def _subdivided(mesh: trimesh.Trimesh, faces: int) -> trimesh.Trimesh:
    """The same surface with about this many faces. Each face that is split adds three."""
    while (missing := faces - len(mesh.faces)) >= 3:
        mesh = mesh.subdivide(range(min(missing // 3, len(mesh.faces))))
    return mesh


def main(mesh: Path, /, units: Unit = "m", factors: tuple[int, ...] = (1, 10, 100)) -> None:
    """Import MESH with `factors` times its faces, each time in a new process, so that start-up counts."""
    surface = read_mesh(mesh).mesh
    faces = len(surface.faces)
    surface.merge_vertices()
    times = []
    for factor in sorted(factors):
        surface = _subdivided(surface, factor * faces)
        seconds, gigabytes = _import_cost(surface, units)
        times.append(seconds)
        print(
            f"{len(surface.faces):>9,} faces: {seconds:5.1f} CPU-s ({seconds / times[0]:.1f} times the first), "
            f"{gigabytes:.2f} GB"
        )


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
