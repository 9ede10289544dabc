"""Measure how the time and memory of `phys2real import` grow with a mesh's faces."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro

from phys2real.objects.importing.reading import read_mesh
from phys2real.objects.importing.units import Unit


def main(mesh: Path, /, units: Unit = "m", factors: tuple[int, ...] = (1, 10, 100)) -> None:
    """Import MESH with `factors` times its faces, each time in a new process, so that start-up counts."""
    surface, first = read_mesh(mesh).mesh, None
    faces = len(surface.faces)
    surface.merge_vertices()
    for factor in sorted(factors):
        while (missing := factor * faces - len(surface.faces)) > 2:
            surface = surface.subdivide(range(min(missing // 3, len(surface.faces))))  # one face becomes four
        with tempfile.TemporaryDirectory() as folder:
            surface.export(path := Path(folder, "mesh.obj"))
            options = ["--mass", "1", "--units", units, "--out", f"{folder}/object"]
            command = [str(Path(sys.executable).with_name("phys2real")), "import", str(path), *options]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(1)
        seconds = usage.ru_utime + usage.ru_stime
        first = first or seconds
        print(f"{len(surface.faces):>9,} faces: {seconds:5.1f} CPU-s ({seconds / first:.1f} times the first), ", end="")
        print(f"{usage.ru_maxrss / 1e6:.2f} GB")


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
