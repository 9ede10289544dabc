"""The second stage: a COLMAP model, ours or the user's, becomes views without distortion and a sparse cloud."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import trimesh
from numpy.typing import NDArray
from PIL import Image

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.scanning.colmap import pycolmap
from phys2real.scanning.frames import MIN_FRAMES, Frame
from phys2real.scanning.view import View, homogeneous, look_at_point

MIN_SWEEP = np.radians(60)
"""The two most different views must be this far apart, as the object sees them."""
_FILE = "cameras.npz"


@dataclass(frozen=True)
class SparseScene:
    """The views and the points matched between them. Until the table is found, the world has any scale and tilt."""

    views: list[View]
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


def read_model(folder: Path, frames: Sequence[Frame]) -> pycolmap.Reconstruction:
    """The user's model, with its images renamed to the frames that were made of them."""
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
    rays = homogeneous(pixels) @ np.linalg.inv(camera.calibration_matrix()).T
    distorted = (camera.img_from_cam(rays) - 0.5).reshape(camera.height, camera.width, 2).astype(np.float32)
    with Image.open(source) as image:
        undistorted = cv2.remap(np.asarray(image), distorted, None, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)
    Image.fromarray(undistorted).save(target, quality=97, subsampling=0)


def write_scene(model: pycolmap.Reconstruction, source: Path, frames: Sequence[Frame], folder: Path) -> None:
    """Write the model's cameras and points into `folder`, with undistorted copies of the `frames` in `source`."""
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


def _require_an_orbit(views: Sequence[View]) -> None:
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
            View(folder / file, (int(width), int(height)), intrinsics, rotation, position)
            for file, (width, height), intrinsics, rotation, position in zip(*columns, strict=True)
        ]
        return SparseScene(views, stored["points"], stored["seen"])
