"""Follow four objects in rendered depth frames while each is pushed in turn, with and without their meshes.

The motions are scripted, so a lost object does not end the scene, and every frame counts.
"""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import shapely
import tyro
from numpy.random import Generator

from benchmarks.tables_of_results import Rows, markdown, rate
from benchmarks.tidy.scenes import TOLERANCE, draw_swap
from benchmarks.topple import imported
from phys2real.core.terminal import Progress
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import motion_between, moved, polar, to_base_frame, wrap
from phys2real.geometry.transforms import planar_transform
from phys2real.hardware.connecting import SEARCH_MARGIN
from phys2real.hardware.simulated_cell.rendering import (
    OBJECT_COLOURS,
    OBJECT_CONTRAST,
    ArmBodies,
    DepthRenderer,
    Placed,
    RenderedBody,
)
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.objects.fr3 import fr3_posture, pushing_posture
from phys2real.objects.model import PushObject, load_object
from phys2real.objects.outline import is_round, symmetry_order
from phys2real.objects.pusher import Pusher
from phys2real.perception.cell_layout import CellLayout, DepthSettings
from phys2real.perception.depth.client import WantedObject
from phys2real.perception.depth.hand_eye import CalibratedCamera
from phys2real.perception.depth.pipeline import STILL_FRAMES, DepthPipeline
from phys2real.perception.depth.surface import SurfaceModel, require_mesh
from phys2real.perception.observations import Sighting, TablePlane
from phys2real.task.goals import footprint_at

OBJECTS = 4
FRAME_RATE = 30
PUSH_FRAMES = 60
SPEED = 0.1
FASTEST_TURN = 1.2
"""A pushed object moves at `SPEED` [m/s], and turns at a random rate up to this [rad/s]."""
REACH = shapely.Point(0, 0).buffer(0.7).intersection(shapely.box(0.38, -0.38, 0.7, 0.38))
"""An object's origin stays in this part of the table."""
ASIDE = (0.3, 0.0, 0.15)
"""Where the pusher's tip waits during a look [m]."""
SEED = 2700
"""The seed of the published scenes. It played no part in tuning."""
_TRIES = 10_000
CELL = CellLayout(table_height=0.0, pusher=Pusher(), tracker=DepthSettings())


@dataclass
class TrackingScore:
    """What the tracker made of some scenes."""

    seconds: list[float] = field(default_factory=list)
    """The CPU time of each frame, on all threads."""
    errors: list[tuple[float, float]] = field(default_factory=list)
    """The distance [m] and the angle [rad] by which each reported pose of a pushed object was off."""
    is_placed: list[bool] = field(default_factory=list)
    """For each object, whether the look after its push saw it under its first name, within `TOLERANCE`."""
    swaps: int = 0
    """How many names were ever reported on another object than their first."""
    extra_names: int = 0
    """How many more names than objects there were at the end: a thing was taken for two, or was lost and renamed."""

    def cells(self) -> list[str]:
        distance, angle = np.sqrt(np.mean(np.square(self.errors), axis=0))
        return [
            f"{1000 * np.mean(self.seconds):.0f} ms",
            f"{len(self.errors):,} of {len(self.seconds):,}",
            f"{1000 * distance:.1f} mm, {math.degrees(angle):.1f}°",
            rate(sum(self.is_placed), len(self.is_placed)),
            str(self.swaps),
            str(self.extra_names),
        ]


def draw_push(obj: PushObject, start: Array, others: shapely.Geometry, rng: Generator) -> tuple[Array, Array]:
    """Draw a straight push that may graze the other objects. One that finds no room is made shorter.

    Args:
        obj: The pushed object.
        start: Its pose (3,).
        others: The footprints of the others.
        rng: The source of randomness.

    Returns:
        The object's poses (frames, 3), and the places (frames, 3) of the pusher's tip behind it.
    """
    for attempt in range(_TRIES):
        direction = polar(np.array(1.0), np.array(rng.uniform(0, math.tau)))
        velocity = np.array([*(SPEED * direction), rng.uniform(-FASTEST_TURN, FASTEST_TURN)]) * 0.999**attempt
        poses = start + velocity * np.arange(1, PUSH_FRAMES + 1)[:, None] / FRAME_RATE
        if not shapely.contains_xy(REACH.union(shapely.Point(start[:2]).buffer(0.01)), *poses[-1, :2]):
            continue
        if any(footprint_at(obj, pose).intersects(others) for pose in poses):
            continue
        corners = to_base_frame(np.array(obj.footprint), poses[:, None]) - poses[:, None, :2]
        tips = poses[:, :2] + direction * ((corners @ direction).min(axis=1, keepdims=True) - CELL.pusher.radius)
        if not shapely.dwithin(shapely.multipoints(tips), others, CELL.pusher.radius):
            return poses, np.pad(tips, ((0, 0), (0, 1)), constant_values=CELL.clearance)
    raise ValueError(f"{obj.name} has no room to move.")


class TrackedScene:
    """Objects on a table, and the live depth tracker's pipeline that watches them.

    Args:
        folders: The folder of each object, by name.
        starts: The pose of each.
        has_meshes: Whether the tracker is given the meshes. It is never told where they lie.
        seed: Seeds the light and the camera's noise.
    """

    def __init__(
        self, folders: Mapping[str, Path], starts: Mapping[str, Sequence[float]], has_meshes: bool, seed: int
    ) -> None:
        self.objects = {name: load_object(folders[name]) for name in starts}
        self.poses = {name: np.array(pose) for name, pose in starts.items()}
        meshes = {name: require_mesh(folders[name]) for name in starts}
        self._bodies = {
            name: RenderedBody(mesh, colour, OBJECT_CONTRAST)
            for (name, mesh), colour in zip(meshes.items(), itertools.cycle(OBJECT_COLOURS))
        }
        self._arm = ArmBodies(CELL.pusher)
        self._renderer = DepthRenderer(ROBOT_FROM_CAMERA, TablePlane(0.0), seed)
        self._clock = itertools.count(0.0, 1 / FRAME_RATE)
        wanted = {
            name: WantedObject(SurfaceModel.of_mesh(mesh, self.objects[name].outline))
            for name, mesh in meshes.items()
            if has_meshes
        }
        camera = CalibratedCamera(ROBOT_FROM_CAMERA, TablePlane(0.0), CELL.pusher)
        region = CELL.workspace.region.buffer(SEARCH_MARGIN)
        self.pipeline = DepthPipeline(camera, region, wanted, takes_all=not has_meshes, in_lock_step=True)
        self.aliases: dict[str, str] = {}
        """The tracker's first name for each object."""
        self._frames: dict[str, Array] = {}
        """The pose (3,) of the tracker's frame for each object, in the object's own."""
        self.swapped: set[str] = set()

    def show(self, tip: Sequence[float] | Array) -> tuple[dict[str, Array], float]:
        """Track the next frame. Return the usable poses (3,) by the tracker's names, and the CPU time [s]."""
        joints = pushing_posture(np.array(tip[:2]), CELL.pusher.length + tip[2])
        things = [Placed(body, planar_transform(tuple(self.poses[name]), 0.0)) for name, body in self._bodies.items()]
        began, rendering = time.process_time(), time.thread_time()
        frame = self._renderer.render([*self._arm.at(joints), *things], next(self._clock))
        posture = fr3_posture(joints, CELL.pusher.length)
        rendering = time.thread_time() - rendering
        followed = self.pipeline.process(frame, posture)
        self.pipeline.shape_updates()
        seconds = time.process_time() - began - rendering
        poses = {alias: each.placed.pose[:3] for alias, each in followed.items() if each.is_usable}
        self._note_swaps(poses)
        return poses, seconds

    def look(self) -> dict[str, Sighting]:
        """Look with the arm aside, and survey the table, as is done before each push."""
        self.pipeline.pause()
        for _ in range(STILL_FRAMES):
            self.show(ASIDE)
        sightings = self.pipeline.look()
        self.pipeline.survey(CELL)
        seen = {alias: np.array(each.pose) for alias, each in sightings.items() if each.status == "seen"}
        for alias, pose in seen.items():
            name = alias if alias in self.objects else self._object_at(pose)
            if name not in self.aliases and alias not in self.aliases.values():
                self.aliases[name] = alias
                self._frames[name] = motion_between(self.poses[name], pose)
        self._note_swaps(seen)
        return sightings

    def error(self, name: str, reported: Array) -> tuple[float, float]:
        """How far a reported pose (3,) puts an object's centroid [m] and its outline's yaw [rad] from the truth.

        With no mesh, the object's frame is the one that the tracker chose when it first saw it. A round
        object has no yaw, and the origin of that frame is compared with its true centroid.
        """
        obj, true = self.objects[name], self.poses[name]
        has_mesh = self.aliases[name] == name
        centroid = to_base_frame(obj.centroid[:2], true)
        if is_round(obj.outline):
            return math.dist(to_base_frame(obj.centroid[:2], reported) if has_mesh else reported[:2], centroid), 0.0
        pose = reported if has_mesh else moved(reported, motion_between(self._frames[name], np.zeros(3)))
        order = symmetry_order(obj.outline) if has_mesh else 1
        angle = float(abs(wrap(order * (pose[2] - true[2])))) / order
        return math.dist(to_base_frame(obj.centroid[:2], pose), centroid), angle

    def _object_at(self, pose: Array) -> str:
        hulls = {name: footprint_at(obj, self.poses[name]).convex_hull for name, obj in self.objects.items()}
        return min(hulls, key=lambda name: hulls[name].distance(shapely.Point(pose[:2])))

    def _note_swaps(self, poses: Mapping[str, Array]) -> None:
        self.swapped |= {
            name for name, alias in self.aliases.items() if alias in poses and self._object_at(poses[alias]) != name
        }


def push_each(scene: TrackedScene, rng: Generator, score: TrackingScore) -> None:
    """Push each object once, with a look before and after, and add the outcome to a score.

    Args:
        scene: The objects and their tracker.
        rng: Draws the pushes.
        score: The score so far.
    """
    scene.look()
    for name, obj in scene.objects.items():
        others = [footprint_at(each, scene.poses[other]) for other, each in scene.objects.items() if other != name]
        for pose, tip in zip(*draw_push(obj, scene.poses[name], shapely.union_all(others), rng), strict=True):
            scene.poses[name] = pose
            poses, seconds = scene.show(tip)
            score.seconds.append(seconds)
            if (alias := scene.aliases.get(name, "")) in poses:
                score.errors.append(scene.error(name, poses[alias]))
        sighting = scene.look().get(scene.aliases.get(name, ""))
        seen = sighting.pose if sighting is not None and sighting.status == "seen" else None
        score.is_placed.append(seen is not None and all(np.less(scene.error(name, np.array(seen)), TOLERANCE)))
    score.swaps += len(scene.swapped)
    score.extra_names += max(len(scene.pipeline.inventory.found) - len(scene.objects), 0)


def track_pushes(folders: tuple[Path, ...], /, scenes: int = 6, seed: int = 0) -> Rows:
    """Measure the tracker's time, errors and swaps on the same scenes, with and without the meshes.

    Args:
        folders: Object folders, of which each scene draws four.
        scenes: How many scenes.
        seed: Seeds the scenes and the camera's noise.
    """
    cv2.setNumThreads(1)
    by_name = {folder.name: folder for folder in folders}
    pool = {name: load_object(folder) for name, folder in by_name.items()}
    accuracy = ["Frames with a pose", "RMS error", "Within 2 cm and 0.1 rad"]
    rows = [["Tracker", "CPU time a frame", *accuracy, "Swaps", "Extra names"]]
    with Progress() as progress:
        for label, has_meshes in (("With the meshes", True), ("With no mesh", False)):
            score = TrackingScore()
            for index in range(scenes):
                progress.show(f"{label}, scene", index, scenes)
                rng = np.random.default_rng([seed, index])
                starts = draw_swap(pool, OBJECTS, rng).starts
                push_each(TrackedScene(by_name, starts, has_meshes, 100 * seed + index), rng, score)
            rows.append([label, *score.cells()])
    return rows


def tracking_table(data: Path, work: Path) -> Rows:
    """Twelve scenes of four household objects, drawn from all of them."""
    (work / "tidy").mkdir(parents=True, exist_ok=True)
    meshes = sorted((data / "household").glob("*.stl"))
    return track_pushes(tuple(imported(mesh, work / "tidy") for mesh in meshes), 12, SEED)


def cli(arguments: list[str], program: str) -> int:
    print(markdown(tyro.cli(track_pushes, args=arguments, prog=program)))
    return 0
