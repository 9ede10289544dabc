"""Drawing the tracker's results over a depth frame."""

import cv2
import numpy as np
from numpy.typing import NDArray

from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import transform_points
from phys2real.perception.depth.surface import SurfaceModel
from phys2real.perception.frames import DepthFrame

type Picture = NDArray[np.uint8]

SURE = (0, 200, 140)
UNSURE = (240, 160, 0)
"""The RGB colours of an object whose yaw is fixed, and of one whose yaw is not."""
_AXIS_LENGTH = 0.06


def picture_of(frame: DepthFrame) -> Picture:
    """An RGB image (rows, columns, 3) of the frame: its colour, and where it has none, its depth in grey."""
    grey = (255 * (1.5 - frame.depth / max(frame.median_depth, 1e-6))).clip(30, 255) * (frame.depth > 0)
    picture = np.repeat(grey.astype(np.uint8)[..., None], 3, axis=2)
    if frame.colour is not None:
        np.copyto(picture, frame.colour, where=frame.colour.any(axis=2, keepdims=True))
    return picture


def _pixels(frame: DepthFrame, camera_from_object: Array, points: Array) -> NDArray[np.int32]:
    return frame.project(transform_points(camera_from_object, points)).round().clip(-1e4, 1e4).astype(np.int32)


def _on_table(points: Array) -> Array:
    return np.pad(points, ((0, 0), (0, 1)))


def draw_object(
    picture: Picture, frame: DepthFrame, surface: SurfaceModel, camera_from_object: Array, has_yaw: bool
) -> None:
    """Tint the object, and draw its outline on the table.

    Args:
        picture: The image to draw on, in place.
        frame: The frame that the image shows.
        surface: The object's model.
        camera_from_object: The object's pose (4, 4) in the camera frame.
        has_yaw: Whether the yaw is fixed. If so, an arrow shows the object's +y.
    """
    colour = SURE if has_yaw else UNSURE
    columns, rows = _pixels(frame, camera_from_object, surface.points).T
    is_in_view = (rows >= 0) & (rows < picture.shape[0]) & (columns >= 0) & (columns < picture.shape[1])
    covered = np.zeros(picture.shape[:2], np.uint8)
    covered[rows[is_in_view], columns[is_in_view]] = 1
    width = 2 * round(1.5 * surface.spacing * frame.intrinsics[0] / max(camera_from_object[2, 3], 0.1)) + 1
    is_covered = cv2.morphologyEx(covered, cv2.MORPH_CLOSE, np.ones((width, width), np.uint8)) > 0
    tinted = 0.6 * picture[is_covered] + 0.4 * np.array(colour)
    outline = _pixels(frame, camera_from_object, _on_table(np.array(surface.outline.exterior.coords)))
    cv2.polylines(picture, [outline], True, colour, 1, cv2.LINE_AA)
    picture[is_covered] = tinted  # the object hides the far side of its outline
    if has_yaw:
        top = np.append(surface.centre, surface.height)
        start, end = _pixels(frame, camera_from_object, np.array([top, np.add(top, (0, _AXIS_LENGTH, 0))])).tolist()
        cv2.arrowedLine(picture, start, end, (255, 255, 255), 2, cv2.LINE_AA, tipLength=0.25)


def draw_envelope(picture: Picture, frame: DepthFrame, surface: SurfaceModel, camera_from_object: Array) -> None:
    """Outline on the table the area that counts as solid until the camera has seen more of the object.

    Args:
        picture: The image to draw on, in place.
        frame: The frame that the image shows.
        surface: The object's model.
        camera_from_object: The object's pose (4, 4) in the camera frame.
    """
    envelope = _pixels(frame, camera_from_object, _on_table(np.array(surface.envelope.exterior.coords)))
    cv2.polylines(picture, [envelope], True, UNSURE, 1, cv2.LINE_AA)


def draw_label(picture: Picture, frame: DepthFrame, point: Array, text: str) -> None:
    """Write a label at a point.

    Args:
        picture: The image to draw on, in place.
        frame: The frame that the image shows.
        point: The point (3,) in the camera frame [m].
        text: The label, in plain ASCII.
    """
    (width, height), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.4, 1)
    left, bottom = (_pixels(frame, np.eye(4), point) - (width // 2, 0)).tolist()
    cv2.rectangle(picture, (left - 2, bottom - height - 1), (left + width + 2, bottom + 3), (0, 0, 0), cv2.FILLED)
    cv2.putText(picture, text, (left, bottom), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255), 1, cv2.LINE_AA)


def draw_caption(picture: Picture, text: str) -> None:
    """Write one line of plain ASCII across the top."""
    picture[:26] //= 4
    cv2.putText(picture, text, (8, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 1, cv2.LINE_AA)


def close_up(frame: DepthFrame, surface: SurfaceModel, camera_from_object: Array) -> Picture:
    """The image cropped to the object, with a margin of a quarter of its size.

    Args:
        frame: The frame.
        surface: The object's model.
        camera_from_object: The object's pose (4, 4) in the camera frame.
    """
    pixels = _pixels(frame, camera_from_object, surface.points)
    margin = np.ptp(pixels, axis=0).max() // 4 + 1
    left, top = (pixels.min(axis=0) - margin).clip(min=0)
    right, bottom = pixels.max(axis=0) + margin
    return picture_of(frame)[top:bottom, left:right]


def encoded(picture: Picture, suffix: str) -> bytes:
    """The picture as a file with this suffix, such as ".png"."""
    return cv2.imencode(suffix, picture[..., ::-1])[1].tobytes()
