"""Scan the real photo sets and a rendered video with `phys2real scan`, and compare the results with the truth."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO

import av
import numpy as np
import shapely
import trimesh
import tyro
from numpy.typing import ArrayLike

from benchmarks.rendered_video import Studio, Walk, write_video
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import require_free
from phys2real.core.terminal import note
from phys2real.geometry.arrays import Array
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.meshes import raycasting_scene
from phys2real.objects.model import MESH_FILE, USD_FILE, load_object
from phys2real.runs.run import Run
from phys2real.scanning.sfm import read_scene
from phys2real.scanning.stages import read_scan
from phys2real.scanning.views import CameraView, rotation_of, sample_visibility
from phys2real.scanning.visual_hull import read_shape

type Part = Literal["dino", "skull", "hammer", "policy", "long"]

DINO_SIDES = np.array([0.0728, 0.0871, 0.0733])
"""The dino's published size along the axes of its calibration (Seitz et al.) [m]."""
SKULL_LENGTH = 0.1
"""A length to scan the skull with [m]. The true one is unknown, and nothing measured depends on it."""
HAMMER_MASS = 0.665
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
    return 1000 * raycasting_scene(mesh).compute_distance(points.astype(np.float32)).numpy().astype(float)


def published_positions(path: Path) -> dict[str, Array]:
    """The camera's centre (3,) for each photo of a Middlebury calibration, whose rows are a name, K, R and t."""
    positions = {}
    for line in path.read_text().splitlines()[1:]:
        name, *numbers = line.split()
        _, rotation, translation = np.split(np.array(numbers, float), [9, 18])
        positions[name] = -rotation.reshape(3, 3).T @ translation
    return positions


@dataclass(frozen=True)
class Result:
    """A scan's figures, and its geometry in the object's frame."""

    figures: dict[str, Any]
    surfaces: dict[str, trimesh.Trimesh]
    """The scan's surface, and the visual hull of its silhouettes alone."""
    views: list[CameraView]
    points: Array
    """The points (n, 3) that the cameras were found from. Neither surface is fitted to them."""


def scan(footage: Path, out: Path, *options: object) -> Result:
    """Run `phys2real scan`, and read back what its stages kept."""
    work = out.with_name(f"{out.name}-work")
    printed = command("scan", footage, "--out", out, "--work", work, *options)
    record = read_scan(out)
    shape = read_shape(next(work.glob("hull-*")))
    scene = read_scene(next(work.glob("cameras-*")))
    in_object_frame = [camera.position for camera in record.cameras]
    scene = scene.moved(similarity([view.position for view in scene.views], in_object_frame))
    hull = shape.grid.surface(shape.hull).apply_transform(record.from_unit)
    return Result(
        figures={name: printed[name] for name in FIGURES},
        surfaces={"scan": trimesh.load_mesh(out / MESH_FILE), "silhouettes": hull},
        views=scene.views,
        points=scene.points[scene.seen.sum(axis=0) >= 3],
    )


def against_points(result: Result) -> dict[str, Any]:
    """How far each surface is from the triangulated points on the object, which stand in for a true mesh."""
    length_mm = 1000 * result.surfaces["scan"].extents.max()
    on_object = result.points[millimetres_from(result.surfaces["silhouettes"], result.points) < 0.15 * length_mm]
    summary = {}
    for name, mesh in result.surfaces.items():
        distances = millimetres_from(mesh, on_object)
        summary[name] = {"median": np.median(distances), "mean": distances.mean()}
    return {"points": len(on_object), "mm_from_points": summary}


def swap_body(run: Path, true_object: Path) -> None:
    """Have Isaac Lab simulate the body in the folder `true_object`, while the run keeps its own outline."""
    for name in (USD_FILE, MESH_FILE):
        shutil.copyfile(true_object / name, Run.open(run).object_folder / name)


@dataclass(frozen=True)
class BenchmarkScan:
    """Measure `scan` on real photos and a rendered video. All parts take about an hour on two cores."""

    out: Path
    """A folder for the videos, scans and runs. Parts that it already holds are refused, as kept stages cost no time."""
    data: Path = Path(os.environ.get("PHYS2REAL_DATA", Path(__file__).parents[3] / "shared/data"))
    """The real data sets; see docs/development.md."""
    parts: tuple[Part, ...] = ("dino", "skull", "hammer", "policy", "long")
    """What to measure. `policy` and `long` use what `hammer` leaves."""
    seed: int = 1
    """Decides the walk around the hammer and the policy's trials."""

    def run(self, stdout: TextIO) -> None:
        if not (self.data / "photos").is_dir():
            raise InputError(f"{self.data} does not hold the real data sets. See docs/development.md.")
        for part in self.parts:
            require_free(self.out / part)
        if {"policy", "long"} & {*self.parts} and "hammer" not in self.parts and not (self.out / "hammer").is_dir():
            raise InputError("`policy` and `long` need `hammer` first. Add it to --parts.")
        self.out.mkdir(parents=True, exist_ok=True)
        figures: dict[str, Any] = {}
        for part in self.parts:
            figures[part] = getattr(self, f"_{part}")()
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

    def _hammer(self) -> dict[str, Any]:
        true = trimesh.load_mesh(self.data / "meshes/hammer/textured.obj", process=False)
        middle_x, middle_y, _ = true.bounds.mean(axis=0)
        bottom = true.bounds[0, 2]
        true.apply_translation((-middle_x, -middle_y, -bottom))
        note("Rendering the video.")
        write_video(self.out / "hammer.mp4", Studio(true).film(Walk(seed=self.seed)))
        result = scan(self.out / "hammer.mp4", self.out / "hammer", "--mass", HAMMER_MASS)
        # The sheet says where the true hammer is in the scan's frame, so nothing is fitted or rescaled.
        from_sheet = np.array(read_scan(self.out / "hammer").from_sheet)
        from_sheet[:3, :3] = rotation_of(from_sheet)
        true.apply_transform(from_sheet)

        outlines = {}
        for name, mesh in {"true": true, **result.surfaces}.items():
            folder = self.out / f"hammer-{name}"
            folder.mkdir()
            path = folder.with_suffix(".ply")
            trimesh.Trimesh(mesh.vertices, mesh.faces).export(path)
            import_mesh(path, folder, "hammer", HAMMER_MASS, units="m", up="z", keep_frame=True)
            outlines[name] = shapely.Polygon(load_object(folder).outline)
        compared = {}
        for name, mesh in result.surfaces.items():
            distances = []
            for one, other in ((mesh, true), (true, mesh)):
                points, _, seen = sample_visibility(one, result.views)
                distances.append(millimetres_from(other, points[seen]))
            compared[name] = {
                "length_error": mesh.extents[1] / true.extents[1] - 1,
                "mean_mm": np.mean([each.mean() for each in distances]),
                "95th_percentile_mm": np.percentile(np.concatenate(distances), 95),
                "footprint_iou": (outlines[name] & outlines["true"]).area / (outlines[name] | outlines["true"]).area,
            }
        return result.figures | compared

    def _policy(self) -> list[dict[str, Any]]:
        """Train on the scan, and evaluate on the true hammer. The policy and the filter know only the scan."""
        run = self.out / "policy"
        command("train", self.out / "hammer", "--out", run, "--no-verify")
        swap_body(run, self.out / "hammer-true")
        options = [
            "--engine",
            "isaaclab",
            "--methods",
            "filter",
            "fused",
            "--seed",
            self.seed,
            "--out",
            self.out / "policy-eval",
        ]
        return command("eval", run, *options)["results"]

    def _long(self) -> dict[str, Any]:
        """The hammer's video, once and ten times over. A small budget keeps later stages from hiding the difference."""
        with av.open(self.out / "long.mp4", "w") as long:
            for repeat in range(10):
                with av.open(self.out / "hammer.mp4") as short:
                    source = short.streams.video[0]
                    stream = long.streams.video[0] if repeat else long.add_stream_from_template(source)
                    for packet in short.demux(source):
                        if packet.pts is not None and packet.dts is not None:
                            packet.pts += repeat * (source.duration or 0)
                            packet.dts += repeat * (source.duration or 0)
                            packet.stream = stream
                            long.mux(packet)
        options = "--mass", HAMMER_MASS, "--frames", 24, "--steps", 200
        videos = {"short": self.out / "hammer.mp4", "long": self.out / "long.mp4"}
        return {name: scan(video, self.out / name, *options).figures for name, video in videos.items()}


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(BenchmarkScan, args=arguments, prog=program))
