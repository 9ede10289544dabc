"""Trials with the depth tracker in the simulated cell, compared with the simulator's true poses."""

import math
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from benchmarks.any_object.held_out import import_household
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import moved, rotate, to_base_frame, to_object_frame, wrap
from phys2real.hardware.records import DeploymentFolder, TrialRecord
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.objects.model import PushObject, load_object
from phys2real.objects.outline import is_round, symmetry_order
from phys2real.task.file import TaskFile

FACING = math.radians(75)
"""A side of the outline counts as seen once the camera has been within this of its normal [rad]."""
OBJECTS = ("book", "c_clamp", "can_opener", "candy_bar", "dvd_case", "hard_drive", "magnifying_glass", "mouse")
"""The household objects of the published trials."""


def object_folders(data: Path, work: Path, objects: Sequence[str]) -> list[Path]:
    """The folder of each object. The household meshes are imported if any is named.

    Args:
        data: The folder that holds household/.
        work: Where the imported objects are kept.
        objects: Names of household meshes, or paths of object folders.
    """
    if not all(Path(name).is_dir() for name in objects):
        import_household(data / "household", work / "objects")
    return [Path(name) if Path(name).is_dir() else work / "objects" / name for name in objects]


def results_folder(work: Path) -> Path:
    """The folder in `work` that keeps the depth benchmarks' results."""
    (work / "depth").mkdir(parents=True, exist_ok=True)
    return work / "depth"


def run_command(*arguments: object, log: Path) -> None:
    """Run a command in the simulated cell and write its messages to `log`, unless that file exists already."""
    if not log.exists():
        words = [sys.executable, "-m", "phys2real", *map(str, arguments), "--robot", "sim", "--tracker", "depth"]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        log.write_text(done.stderr)


def object_options(object_folder: Path, out: Path, has_mesh: bool) -> tuple[object, ...]:
    """The options of `deploy` that put the object on the table. It is pushed even if it might roll.

    Args:
        object_folder: The object.
        out: The trial's folder. An object with no mesh is saved beside it.
        has_mesh: Whether the tracker is given the mesh.
    """
    unknown = "--on-table", object_folder, "--save-object", out.with_name(f"{out.name}-object"), "--no-vision"
    return "--push-anyway", *(("--object", object_folder) if has_mesh else unknown)


class ObjectTrials(NamedTuple):
    """The trials of one object. One that the preflight refused has no record, and is a failure."""

    trials: list[TrialRecord]
    errors: Array
    """(n, 2): for each pose that was reported while pushing, its distance [m] and angle [rad] from the truth."""
    outline_error: float | None
    """With no mesh: the mean distance [m] from the seen sides to the outline that the first trial left."""
    last_line: str


def push(object_folder: Path, folder: Path, has_mesh: bool, trials: int, seed: int) -> ObjectTrials:
    """Deploy `any` on an object, and measure the tracker's errors.

    Args:
        object_folder: The object.
        folder: Where the trials are kept. Trials that are there already are not run again.
        has_mesh: Whether the tracker is given the mesh.
        trials: How many trials to run.
        seed: Seeds the trials and the camera's noise.
    """
    obj = load_object(object_folder)
    out = folder / f"{obj.name}-{'mesh' if has_mesh else 'none'}-{seed}"
    told = object_options(object_folder, out, has_mesh)
    log = out.with_suffix(".log")
    run_command("deploy", "any", *told, "--trials", trials, "--seed", seed, "--out", out, log=log)
    records = DeploymentFolder(out).trials()
    pushed = [trial for trial in records if trial.duration > 0]
    errors = [_tracking_errors(DeploymentFolder(out), trial.number, obj if has_mesh else None) for trial in pushed]
    outline_error = None
    if not has_mesh and records:
        outline_error = _outline_error(DeploymentFolder(out), obj)
    return ObjectTrials(
        records, np.concatenate([np.empty((0, 2)), *errors]), outline_error, log.read_text().splitlines()[-1]
    )


def _truth(folder: DeploymentFolder, number: int) -> Array:
    """Rows of t, x, y and an unwrapped yaw."""
    lines = folder.truth(number).read_text().splitlines()[1:]
    truth = np.array([line.split(",") for line in lines], float).reshape(-1, 4)
    truth[:, 3] = np.unwrap(truth[:, 3])
    return truth


def _tracking_errors(folder: DeploymentFolder, number: int, known: PushObject | None) -> Array:
    """The distance [m] and angle [rad] (n, 2) between each tracked pose and the true pose at its capture.

    A symmetric object is compared with the equivalent yaw at which the tracker first reported it.
    """
    log = np.genfromtxt(folder.log(number), delimiter=",", names=True)
    truth = _truth(folder, number)
    poses = np.column_stack([log["object_x"], log["object_y"], log["object_yaw"]])
    times = log["t"] - log["pose_age"]
    is_new = np.diff(times, prepend=-1.0) > 0.01
    rows = is_new & np.isfinite(poses).all(axis=1) & (times >= truth[0, 0]) & (times <= truth[-1, 0])
    poses = poses[rows]
    true = np.column_stack([np.interp(times[rows], truth[:, 0], column) for column in truth[:, 1:].T])
    if known is not None and len(poses):
        turn = float(wrap(poses[0, 2] - true[0, 2]))
        step = math.tau / symmetry_order(known.outline)
        turn = turn if is_round(known.outline) else step * round(turn / step)
        centroid = np.array(known.centroid[:2])
        true = moved(true, np.append(centroid - rotate(centroid, turn), turn))
    return np.column_stack([np.linalg.norm(poses[:, :2] - true[:, :2], axis=1), np.abs(wrap(poses[:, 2] - true[:, 2]))])


def _outline_error(folder: DeploymentFolder, obj: PushObject) -> float | None:
    """The mean distance [m] from the true outline's seen sides to the learned outline, with no alignment."""
    first = folder.trials()[0]
    truth = _truth(folder, 1)
    if first.start is None or not len(truth):
        return None
    true_start = TaskFile().trial_start(0)
    ring = shapely.LinearRing(to_object_frame(to_base_frame(obj.outline, true_start), truth[0, 1:]))
    along = np.arange(0, ring.length, 0.002)
    points = shapely.get_coordinates(ring.interpolate(along))
    tangents = np.roll(points, -2, axis=0) - np.roll(points, 2, axis=0)
    normals = np.arctan2(-tangents[:, 0], tangents[:, 1])
    cameras = to_object_frame(ROBOT_FROM_CAMERA[:2, 3], truth[::10, 1:])
    is_seen = np.zeros(len(points), bool)
    body = shapely.Polygon(ring).buffer(-0.001)
    for camera in cameras:
        bearings = np.arctan2(*(camera - points).T[::-1])
        rays = shapely.linestrings(np.stack(np.broadcast_arrays(points, camera), axis=1))
        is_seen |= (np.abs(wrap(bearings - normals)) < FACING) & ~shapely.intersects(body, rays)
    learned = shapely.LinearRing(first.outline)
    return float(shapely.distance(learned, shapely.points(points[is_seen])).mean())
