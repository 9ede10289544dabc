"""Structure from motion with pycolmap: SIFT features, matching, and incremental mapping with bundle adjustment.

Matching widens until 90% of the frames are registered: first a video's neighbouring frames, then all pairs, then finer
features. The COLMAP model, whether found here or given by the user, becomes a `SparseScene` of undistorted views.

Import pycolmap from this module, which guards against its effects on zlib and SIGTERM.
"""

import itertools
import os
import signal
import tempfile
import threading

# pycolmap exports a zlib of its own. If the system's is not loaded first, the two mix, and compressing corrupts memory.
import zlib  # noqa: F401
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pycolmap
import trimesh
from numpy.typing import NDArray
from PIL import Image

from phys2real.core.errors import InputError
from phys2real.core.processes import DEBUG
from phys2real.geometry.arrays import Array
from phys2real.geometry.vision import intrinsics_of, unproject
from phys2real.scanning.frames import MIN_FRAMES, ScanFrame
from phys2real.scanning.stages import ShowProgress
from phys2real.scanning.views import CameraView, look_at_point

MIN_REGISTERED_SHARE = 0.9
"""If a smaller fraction of the frames is registered, wider matching is tried."""
NEIGHBOURS = 5
"""A video's frame is first matched with this many of those that follow it."""
_PAIRS_AT_ONCE = 120
MIN_SWEEP = np.radians(60)
"""The two most different views must be at least this far apart, as seen from the object [rad]."""
_FILE = "cameras.npz"

pycolmap.logging.minloglevel = 0 if DEBUG else 3
if threading.current_thread() is threading.main_thread():  # pycolmap's logger took SIGTERM, to print a stack trace
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def cancellable(work: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a COLMAP function in another thread, and cancel it on Ctrl-C, which reaches only the main thread.

    Args:
        work: A function of pycolmap that takes a `cancellation_token`.
        arguments: Its positional arguments.
        options: Its keyword arguments.
    """
    token = pycolmap.CancellationToken()
    with ThreadPoolExecutor(1) as thread:
        # An executor does not wait for a thread whose start was interrupted, so the thread starts before the work.
        thread.submit(lambda: None).result()
        try:
            return thread.submit(work, *arguments, **options, cancellation_token=token).result()
        finally:
            token.cancel()


def _extract(
    database: Path, folder: Path, frames: Sequence[ScanFrame], fine: bool, report: Callable[[int], None]
) -> None:
    options = pycolmap.FeatureExtractionOptions()
    options.sift.peak_threshold = 0.002 if fine else 0.001  # plain objects have only faint features
    options.sift.max_num_features = 6000 if fine else 3000
    options.num_threads = min(len(os.sched_getaffinity(0)), 4)  # each holds a pyramid of some 300 MB
    done = 0
    for lens, size in dict.fromkeys((frame.lens, frame.size) for frame in frames):
        alike = [frame for frame in frames if frame.lens == lens and frame.size == size]
        width, height = size
        reader = pycolmap.ImageReaderOptions()
        options.sift.first_octave = -1 if fine or max(width, height) < 1000 else 0
        if alike[0].focal:
            reader.camera_params = f"{alike[0].focal},{width / 2},{height / 2},0"
        for batch in itertools.batched([frame.file for frame in alike], 8):
            cancellable(pycolmap.extract_features, database, folder, batch, pycolmap.CameraMode.SINGLE, reader, options)
            with pycolmap.Database.open(database) as opened:
                reader.existing_camera_id = opened.read_image_with_name(batch[0]).camera_id
            done += len(batch)
            report(done)


def _match(database: Path, pairs: list[tuple[str, str]], seed: int, report: Callable[[int], None]) -> None:
    listing = database.with_name("pairs.txt")
    verification = pycolmap.TwoViewGeometryOptions()
    verification.ransac.random_seed = seed
    pairing = pycolmap.ImportedPairingOptions(match_list_path=listing)
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        listing.write_text("".join(f"{one} {other}\n" for one, other in pairs[start : start + _PAIRS_AT_ONCE]))
        cancellable(pycolmap.match_image_pairs, database, pairing_options=pairing, verification_options=verification)
        report(min(start + _PAIRS_AT_ONCE, len(pairs)))


def _map(database: Path, folder: Path, seed: int, report: Callable[[int], None]) -> pycolmap.Reconstruction:
    options = pycolmap.IncrementalPipelineOptions(random_seed=seed, max_num_models=3, min_model_size=5)
    options.ba_global_frames_ratio = 1.3
    options.ba_global_points_ratio = 1.3
    options.ba_global_max_refinements = 2
    options.ba_global_function_tolerance = 1e-6
    options.ba_local_function_tolerance = 1e-4
    options.mapper.abs_pose_min_num_inliers = 20
    options.mapper.init_min_tri_angle = 6.0
    placed = itertools.count(3)  # the first pair is placed without a call
    models = cancellable(
        pycolmap.incremental_mapping,
        database,
        folder,
        database.parent / "models",
        options,
        next_image_callback=lambda: report(next(placed)),
    )
    return max(models.values(), key=lambda model: model.num_reg_images(), default=pycolmap.Reconstruction())


def _counter(show: ShowProgress, name: str, total: int) -> Callable[[int], None]:
    show(name, 0, total)
    return lambda done: show(name, min(done, total), total)


class _Attempt(NamedTuple):
    label: str
    """What is added to the names of its progress bars."""
    fine: bool
    pairs: list[tuple[int, int]]


def _attempts(count: int, in_order: bool) -> list[_Attempt]:
    """Ever wider ways to match `count` frames. In order, neighbours come first, with a few pairs to close the loop."""
    everything = list(itertools.combinations(range(count), 2))
    finer = _Attempt(" (finer features)", fine=True, pairs=everything)
    if not in_order:
        return [_Attempt("", fine=False, pairs=everything), finer]
    near = [(one, other) for one, other in everything if other - one <= NEIGHBOURS or one % 3 == other % 3 == 0]
    return [_Attempt("", fine=False, pairs=near), _Attempt(" (all pairs)", fine=False, pairs=everything), finer]


def register_frames(
    folder: Path, frames: Sequence[ScanFrame], in_order: bool, seed: int, show: ShowProgress
) -> pycolmap.Reconstruction:
    """Run structure from motion, and return the COLMAP model that registers the most frames.

    Args:
        folder: The folder that holds the frames' files.
        frames: The frames.
        in_order: Whether consecutive frames are neighbours, as in a video.
        seed: Seeds RANSAC and the mapper.
        show: Reports progress.
    """
    best = pycolmap.Reconstruction()
    with tempfile.TemporaryDirectory() as scratch:
        for label, fine, pairs in _attempts(len(frames), in_order):
            database = Path(scratch, "fine.db" if fine else "coarse.db")
            if not database.exists():
                _extract(database, folder, frames, fine, _counter(show, f"features{label}", len(frames)))
            names = [(frames[one].file, frames[other].file) for one, other in pairs]
            _match(database, names, seed, _counter(show, f"matching{label}", len(pairs)))
            report_placed = _counter(show, f"cameras{label}", len(frames))
            model = _map(database, folder, seed, report_placed)
            report_placed(len(frames))
            best = max(best, model, key=lambda model: model.num_reg_images())
            if best.num_reg_images() >= MIN_REGISTERED_SHARE * len(frames):
                break
    return best


@dataclass(frozen=True)
class SparseScene:
    """The registered views and the sparse point cloud. Its world frame has an arbitrary scale and orientation."""

    views: list[CameraView]
    points: Array
    """The triangulated points (n, 3)."""
    seen: NDArray[np.bool_]
    """Whether each view shows each point (views, n)."""

    def moved(self, transform: Array) -> "SparseScene":
        """The same scene after a similarity `transform` (4, 4) of the world."""
        views = [view.moved(transform) for view in self.views]
        return replace(self, views=views, points=trimesh.transform_points(self.points, transform))


def model_files(folder: Path) -> list[Path]:
    """The three files of the COLMAP model in `folder`, or in its sparse/0, sparse or 0."""
    for place in (folder, folder / "sparse/0", folder / "sparse", folder / "0"):
        for suffix in (".bin", ".txt"):
            files = [place / f"{name}{suffix}" for name in ("cameras", "images", "points3D")]
            if all(file.is_file() for file in files):
                return files
    raise InputError(
        f"{folder} holds no COLMAP model. Give the folder with cameras, images and points3D (.bin or .txt)."
    )


def read_model(folder: Path, frames: Sequence[ScanFrame]) -> pycolmap.Reconstruction:
    """Read the user's COLMAP model in `folder`, and rename its images to the `frames` that were made of them."""
    place = model_files(folder)[0].parent
    try:
        model = pycolmap.Reconstruction(place)
    except (ValueError, RuntimeError, IndexError, MemoryError):
        raise InputError(f"The COLMAP model in {folder} is damaged. Export it again, or leave --colmap out.") from None
    files = {frame.origin.lower(): frame.file for frame in frames}
    for image in model.images.values():
        image.name = files.get(Path(image.name).name.lower(), f"absent/{image.name}")
    count = sum(image.name in files.values() for image in model.images.values())
    if count < MIN_FRAMES:
        raise InputError(f"The COLMAP model in {folder} names only {count} of these photos. Give those it was made of.")
    return model


def _undistort(source: Path, camera: pycolmap.Camera, target: Path) -> None:
    pixels = np.stack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)), axis=-1).reshape(-1, 2) + 0.5
    rays = unproject(intrinsics_of(camera.calibration_matrix()), pixels)
    distorted = (camera.img_from_cam(rays) - 0.5).reshape(camera.height, camera.width, 2).astype(np.float32)
    with Image.open(source) as image:
        undistorted = cv2.remap(np.asarray(image), distorted, None, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)
    Image.fromarray(undistorted).save(target, quality=97, subsampling=0)


def write_scene(model: pycolmap.Reconstruction, source: Path, frames: Sequence[ScanFrame], folder: Path) -> None:
    """Undistort the registered frames, and save them with their cameras and the sparse points, for `read_scene`.

    Args:
        model: The COLMAP model, whose images are named as the frames' files.
        source: The folder that holds the frames' files.
        frames: All the frames, registered or not.
        folder: An empty folder for the result.

    Raises:
        InputError: Too few frames are registered, or the cameras do not go around one spot.
    """
    placed = {model.image(number).name: model.image(number) for number in model.reg_image_ids()}
    kept = [frame for frame in frames if frame.file in placed]
    if len(kept) < max(MIN_FRAMES, len(frames) / 4):
        raise InputError(
            f"Only {len(kept)} of {len(frames)} frames could be placed. Put the object on the marker sheet or a "
            "newspaper, leave it still, and move around it in small steps, without zooming."
        )
    point_ids = np.array(sorted(model.point3D_ids()))
    intrinsics = []
    seen = []
    for frame in kept:
        image = placed[frame.file]
        camera = pycolmap.Camera(image.camera.todict())
        width, height = frame.size
        aspect_change = camera.width * height / (camera.height * width)
        if abs(aspect_change - 1) > 0.01:
            raise InputError(
                f"{frame.origin} was turned or cropped after the COLMAP model was made. Give the original."
            )
        camera.rescale(width, height)
        _undistort(source / frame.file, camera, folder / frame.file)
        intrinsics.append(camera.calibration_matrix())
        seen.append(np.isin(point_ids, [point.point3D_id for point in image.points2D if point.has_point3D()]))
    np.savez_compressed(
        folder / _FILE,
        files=[frame.file for frame in kept],
        sizes=[frame.size for frame in kept],
        intrinsics=intrinsics,
        rotations=[placed[frame.file].cam_from_world().rotation.matrix() for frame in kept],
        positions=[placed[frame.file].projection_center() for frame in kept],
        points=np.array([model.point3D(number).xyz for number in point_ids.tolist()]).reshape(-1, 3),
        seen=seen,
    )
    _require_an_orbit(read_scene(folder).views)


def _require_an_orbit(views: Sequence[CameraView]) -> None:
    centre, _ = look_at_point(views)
    directions = trimesh.unitize(np.array([view.position for view in views]) - centre)
    sweep = np.arccos((directions @ directions.T).min().clip(-1, 1))
    facing = np.mean([view.in_frame(view.pixels(centre[None])) for view in views])
    if sweep < MIN_SWEEP or facing < 0.5:
        raise InputError(
            "The camera does not go around one spot. Leave the object still, keep it in the middle of the picture, "
            "and walk all the way around it."
        )


def read_scene(folder: Path) -> SparseScene:
    """The scene that `write_scene` left in `folder`."""
    with np.load(folder / _FILE) as stored:
        columns = [stored[name] for name in ("files", "sizes", "intrinsics", "rotations", "positions")]
        views = [
            CameraView(folder / file, (int(width), int(height)), intrinsics, rotation, position)
            for file, (width, height), intrinsics, rotation, position in zip(*columns, strict=True)
        ]
        return SparseScene(views, stored["points"], stored["seen"])
