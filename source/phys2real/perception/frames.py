"""Camera frames, and the protocols of the cameras that deliver them.

The camera frame is OpenCV's: x to the right, y down and z along the optical axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.vision import Intrinsics, image_rays, project

MAX_SIDE = 4096
"""The largest width or height of a frame [px]."""
USUAL_RANGE = (0.15, 3.0)
"""The median depth of a frame that shows a table must lie in this range [m]."""
LEAST_VALID_SHARE = 0.05
"""A usable frame has a depth in at least this fraction of its pixels."""
LONGEST_DELAY = 10.0
"""A frame that seems older than this on arrival [s], or to come from the future, was stamped by another clock."""
PIXEL_SIZE = 0.0015
"""The tracker subsamples finer frames until a pixel is about this wide at the median depth [m]."""


@dataclass(frozen=True)
class DepthFrame:
    """One frame from a pinhole depth camera.

    Align the colour to the depth, not the depth to the colour: resampling would crop and bias the depth.
    """

    depth: NDArray[np.float32]
    """(rows, columns): the distance along the optical axis [m], and 0 where there is no measurement."""
    intrinsics: Intrinsics
    """The depth image's fx, fy, cx and cy [px]."""
    time: float
    """The time of capture [s]. A live camera gives it on the clock of `time.monotonic`."""
    colour: NDArray[np.uint8] | None = None
    """(rows, columns, 3): RGB, aligned with `depth`. Black marks a pixel that has no colour."""

    @property
    def rays(self) -> NDArray[np.float32]:
        """(rows, columns, 3): each pixel's ray in the camera frame, scaled to a depth of 1 m."""
        return image_rays(self.intrinsics, self.depth.shape)

    @property
    def median_depth(self) -> float:
        """The median of the measured depths [m], or 0 if there are none."""
        sample = self.depth[::8, ::8]
        known = sample[sample > 0]
        return float(np.median(known)) if len(known) else 0.0

    def project(self, points: Array) -> Array:
        """The column and row (..., 2) at which points (..., 3) of the camera's frame appear."""
        return project(self.intrinsics, points)

    @property
    def thinning(self) -> int:
        """The subsampling step that makes a pixel about `PIXEL_SIZE` wide at the median depth."""
        return max(1, round(PIXEL_SIZE * self.intrinsics[0] / max(self.median_depth, USUAL_RANGE[0])))

    def thinned(self) -> "DepthFrame":
        """The frame, subsampled by `thinning`."""
        return self.subsampled(self.thinning)

    def subsampled(self, step: int) -> "DepthFrame":
        """The frame with only every `step`-th row and column."""
        fx, fy, cx, cy = (value / step for value in self.intrinsics)
        colour = None if self.colour is None else self.colour[::step, ::step]
        return DepthFrame(self.depth[::step, ::step], (fx, fy, cx, cy), self.time, colour)


@dataclass(frozen=True)
class Lens:
    """A colour camera's intrinsics, with its lens distortion coefficients in OpenCV's order."""

    intrinsics: Intrinsics
    distortion: tuple[float, ...] = ()


class GreyFrame(NamedTuple):
    """One image from a camera that watches an AprilTag."""

    picture: NDArray[np.uint8]
    """(rows, columns): the grey levels."""
    delay: float
    """The time from its capture to its arrival [s]; 0 if the camera does not stamp its images."""


class GreyCamera(Protocol):
    """A live source of grey images."""

    lens: Lens

    def read(self) -> GreyFrame | None:
        """Wait for the next image. None if it does not come."""

    def close(self) -> None:
        """Release the camera."""


def capture_delay(age: float) -> float:
    """A frame's `age` on arrival [s] according to its time stamp; or 0 if the stamp must be from another clock."""
    return age if 0 <= age <= LONGEST_DELAY else 0.0


class DepthCamera(Protocol):
    """A live source of depth frames."""

    def read(self) -> DepthFrame | None:
        """The newest frame. It may wait up to half a second for one, and gives None if none comes."""

    def close(self) -> None:
        """Release the camera."""


def well_formed(frame: DepthFrame) -> DepthFrame:
    """Validate a frame from a user's file or code. The result has the declared types, and 0 in place of NaN."""
    depth = np.array(frame.depth, np.float32)
    if depth.ndim != 2 or not 16 <= min(depth.shape) <= max(depth.shape) <= MAX_SIDE:
        raise InputError(f"The depth has the shape {depth.shape}. Give one channel, 16 to {MAX_SIDE} pixels a side.")
    depth[~(np.isfinite(depth) & (depth > 0))] = 0.0
    rows, columns = depth.shape
    fx, fy, cx, cy = map(float, frame.intrinsics)
    if not (0 < cx < columns and 0 < cy < rows and all(0.1 < focal / columns < 20 for focal in (fx, fy))):
        raise InputError(f"The intrinsics do not suit a frame of {columns} x {rows}. Give fx, fy, cx and cy in pixels.")
    if frame.colour is not None and np.shape(frame.colour) != (rows, columns, 3):
        raise InputError("The colour and the depth differ in size. Align one with the other, or leave the colour out.")
    colour = None if frame.colour is None else np.asarray(frame.colour, np.uint8)
    return DepthFrame(depth, (fx, fy, cx, cy), float(frame.time), colour)


def require_usable_depth(frame: DepthFrame) -> None:
    """Refuse a frame that is nearly empty, or whose depths are not plausible for a table, in metres."""
    share = float(np.mean(frame.depth > 0))
    if share < LEAST_VALID_SHARE:
        raise InputError(
            f"No table is in view: only {share:.0%} of the pixels have a depth. Uncover the camera, and aim it at one."
        )
    nearest, farthest = USUAL_RANGE
    if not nearest <= frame.median_depth <= farthest:
        raise InputError(
            f"The median depth is {frame.median_depth:.3g} m, so the depth seems to be in the wrong unit. "
            "Correct its scale; or if that is right, put the camera about 0.8 m from the table."
        )


def median_frame(frames: Sequence[DepthFrame]) -> DepthFrame:
    """Denoise several frames of a static scene by taking each pixel's median depth.

    A pixel that has a depth in fewer than half of the frames gets none. The colour and the time are the last frame's.
    """
    ordered = np.sort([frame.depth for frame in frames], axis=0)
    known = np.count_nonzero(ordered, axis=0)
    middle = len(frames) - 1 - np.stack([(known - 1).clip(min=0) // 2, known // 2]).clip(max=len(frames) - 1)
    depth = np.take_along_axis(ordered, middle, axis=0).mean(axis=0)
    return replace(frames[-1], depth=np.where(2 * known >= len(frames), depth, np.float32(0)))
