"""Scan the real photo sets with `phys2real scan`, and compare the results with the truth."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np
import trimesh
import tyro
from numpy.typing import ArrayLike

from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import require_free
from phys2real.core.terminal import note
from phys2real.geometry.arrays import Array
from phys2real.geometry.raycasting import RayCaster
from phys2real.objects.model import MESH_FILE
from phys2real.scanning.sfm import read_scene
from phys2real.scanning.stages import read_scan
from phys2real.scanning.views import rotation_of
from phys2real.scanning.visual_hull import read_hull

type Part = Literal["dino", "skull"]

DINO_SIDES = np.array([0.0728, 0.0871, 0.0733])
"""The dino's published size along the axes of its calibration (Seitz et al.) [m]."""
SKULL_LENGTH = 0.1
"""A length to scan the skull with [m]. The true one is unknown, and nothing measured depends on it."""
FIGURES = ("size", "watertight", "frames", "registered", "psnr", "warnings", "minutes", "cpu_minutes", "gigabytes")
"""The keys of `command`'s result that are reported for every scan."""


def command(*arguments: object) -> dict[str, Any]:
    """What `phys2real` prints, with its wall time and its peak memory."""
    started = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "phys2real", *map(str, arguments), "--json"], stdout=subprocess.PIPE
    )
    printed = process.stdout.read() if process.stdout else b""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise Phys2RealError(f"`phys2real {arguments[0]}` failed, for the reason above.")
    cost = {"minutes": (time.monotonic() - started) / 60, "cpu_minutes": (usage.ru_utime + usage.ru_stime) / 60}
    return json.loads(printed) | cost | {"gigabytes": usage.ru_maxrss * 1024 / 1e9}


def similarity(points: ArrayLike, onto: ArrayLike) -> Array:
    """The similarity (4, 4) that takes `points` (n, 3) nearest to `onto` (n, 3)."""
    return trimesh.registration.procrustes(np.array(points), np.array(onto), reflection=False)[0]


def millimetres_from(mesh: trimesh.Trimesh, points: Array) -> Array:
    """The distance of each of points (n, 3) from the mesh [mm]."""
    return 1000 * RayCaster(mesh).distances(points).astype(float)


def published_positions(path: Path) -> dict[str, Array]:
    """The camera's centre (3,) for each photo of a Middlebury calibration, whose rows are a name, K, R and t."""
    positions = {}
    for line in path.read_text().splitlines()[1:]:
        name, *numbers = line.split()
        _, rotation, translation = np.split(np.array(numbers, float), [9, 18])
        positions[name] = -rotation.reshape(3, 3).T @ translation
    return positions


@dataclass(frozen=True)
class MeasuredScan:
    """A scan's figures, and its geometry in the object's frame."""

    figures: dict[str, Any]
    surfaces: dict[str, trimesh.Trimesh]
    """The scan's surface, and the visual hull of its silhouettes alone."""
    points: Array
    """The points (n, 3) that the cameras were found from. Neither surface is fitted to them."""


def scan(footage: Path, out: Path, *options: object) -> MeasuredScan:
    """Run `phys2real scan`, and read back its cached stages.

    Args:
        footage: The folder of photos.
        out: The object's folder. The stages are kept beside it.
        options: More words of the command line.
    """
    work = out.with_name(f"{out.name}-work")
    printed = command("scan", footage, "--out", out, "--work", work, *options)
    record = read_scan(out)
    shape = read_hull(next(work.glob("hull-*")))
    scene = read_scene(next(work.glob("cameras-*")))
    in_object_frame = [camera.position for camera in record.cameras]
    scene = scene.moved(similarity([view.position for view in scene.views], in_object_frame))
    hull = shape.grid.surface(shape.hull).apply_transform(record.from_unit)
    return MeasuredScan(
        figures={name: printed[name] for name in FIGURES},
        surfaces={"scan": trimesh.load_mesh(out / MESH_FILE), "silhouettes": hull},
        points=scene.points[scene.seen.sum(axis=0) >= 3],
    )


def against_points(result: MeasuredScan) -> dict[str, Any]:
    """How far each surface is from the triangulated points on the object, which stand in for a true mesh."""
    length_mm = 1000 * result.surfaces["scan"].extents.max()
    on_object = result.points[millimetres_from(result.surfaces["silhouettes"], result.points) < 0.15 * length_mm]
    summary = {}
    for name, mesh in result.surfaces.items():
        distances = millimetres_from(mesh, on_object)
        summary[name] = {"median": np.median(distances), "mean": distances.mean()}
    return {"points": len(on_object), "mm_from_points": summary}


@dataclass(frozen=True)
class BenchmarkScan:
    """Measure `scan` on real photos. Both sets take about 25 minutes on one core."""

    out: Path
    """A folder for the scans. Parts that it already holds are refused, as kept stages cost no time."""
    data: Path = Path(os.environ.get("PHYS2REAL_DATA", Path(__file__).parents[3] / "shared/data"))
    """The real data sets; see docs/development.md."""
    parts: tuple[Part, ...] = ("dino", "skull")
    """Which photo sets to scan."""

    def run(self, stdout: TextIO) -> None:
        if not (self.data / "photos").is_dir():
            raise InputError(f"{self.data} does not hold the real data sets. See docs/development.md.")
        for part in self.parts:
            require_free(self.out / part)
        self.out.mkdir(parents=True, exist_ok=True)
        figures: dict[str, Any] = {}
        for part in self.parts:
            figures[part] = self._dino() if part == "dino" else self._skull()
            note(f"{part}: {figures[part]}")
        print_json(stdout, figures)

    def _dino(self) -> dict[str, Any]:
        """The published sides lie along the calibration's axes, so the scan is turned to those. It is not rescaled."""
        photos = self.data / "photos/dino"
        result = scan(photos, self.out / "dino", "--mass", 0.15, "--length", DINO_SIDES.max())
        published = published_positions(photos / "dino_par.txt")
        cameras = read_scan(self.out / "dino").cameras
        truth = [published[camera.origin] for camera in cameras]
        turn = rotation_of(similarity([camera.position for camera in cameras], truth))
        errors = {
            name: (np.ptp(mesh.vertices @ turn.T, axis=0) / DINO_SIDES - 1).tolist()
            for name, mesh in result.surfaces.items()
        }
        return result.figures | {"side_errors": errors} | against_points(result)

    def _skull(self) -> dict[str, Any]:
        result = scan(self.data / "photos/skull", self.out / "skull", "--mass", 0.2, "--length", SKULL_LENGTH)
        return result.figures | against_points(result)


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(BenchmarkScan, args=arguments, prog=program))
