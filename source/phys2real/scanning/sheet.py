"""The printed sheet of ArUco markers, which gives a scan its metric scale and its table plane.

The sheet's frame has its origin in the middle, x to the right, y to the top of the page and z up, in metres.
"""

import io
from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
import trimesh
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from phys2real.geometry.arrays import Array
from phys2real.scanning.options import RULER
from phys2real.scanning.views import CameraView, triangulate

PAPER = (0.210, 0.297)
"""The width and height of A4 [m]. What is printed also fits on Letter."""
MARKER = 0.024
"""The side of a marker [m]."""
CENTRES = np.array([(0.040 * column, 0.044 * (2.5 - row), 0.0) for row in range(6) for column in range(-2, 3)])
"""The markers' centres (30, 3), by number. They fill the page, so that some stay in view whatever lies on it."""
MIN_MARKERS = 4
MAX_RESIDUAL = 0.0015
"""How far a marker may be from its place on a flat sheet [m]."""
_DICTIONARY = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50)  # not the tags that `deploy` tracks
_DOTS_PER_METRE = 12_000


def _dots(x: float, y: float) -> tuple[int, int]:
    """The pixel of the page at this point of the sheet's frame."""
    width, height = PAPER
    return round((width / 2 + x) * _DOTS_PER_METRE), round((height / 2 - y) * _DOTS_PER_METRE)


def _specks() -> Image.Image:
    """A pattern that never repeats. It places the cameras on a plain table, as markers look alike to a matcher."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(504, 380)), 2.2)
    size = round(0.190 * _DOTS_PER_METRE), round(0.252 * _DOTS_PER_METRE)
    enlarged = np.asarray(Image.fromarray(noise.astype(np.float32)).resize(size, Image.Resampling.BICUBIC))
    return Image.fromarray(np.where(enlarged > 0.6 * noise.std(), 170, 255).astype(np.uint8))


def draw_sheet() -> Image.Image:
    """The whole page, in grey."""
    width, height = PAPER
    page = Image.new("L", _dots(width / 2, -height / 2), 255)
    pen = ImageDraw.Draw(page)
    page.paste(_specks(), _dots(-0.095, 0.126))
    quiet_zone = MARKER / 2 + 0.003
    for number, (x, y, _) in enumerate(CENTRES):
        pen.rectangle([_dots(x - quiet_zone, y + quiet_zone), _dots(x + quiet_zone, y - quiet_zone)], fill=255)
        marker = cv2.aruco.generateImageMarker(_DICTIONARY, number, round(MARKER * _DOTS_PER_METRE))
        page.paste(Image.fromarray(marker), _dots(x - MARKER / 2, y + MARKER / 2))
    pen.line([_dots(-RULER / 2, -0.129), _dots(RULER / 2, -0.129)], fill=0, width=4)
    for end in (-RULER / 2, RULER / 2):
        pen.line([_dots(end, -0.127), _dots(end, -0.131)], fill=0, width=4)
    words = f"Phys2Real marker sheet 1. Print at 100%: the line at the foot must be {1000 * RULER:.0f} mm long."
    pen.text(_dots(0, 0.1295), words, fill=0, font=ImageFont.load_default(44), anchor="mm")
    return page


def sheet_pdf() -> bytes:
    """The page as a PDF file, at its true size."""
    pdf = io.BytesIO()
    draw_sheet().save(pdf, "PDF", resolution=0.0254 * _DOTS_PER_METRE, quality=95, title="Phys2Real marker sheet 1")
    return pdf.getvalue()


def find_markers(picture: Image.Image) -> dict[int, Array]:
    """The pixel at the centre of each marker. Blur rounds a marker's corners, but leaves its centre in place."""
    settings = cv2.aruco.DetectorParameters()
    settings.cornerRefinementMethod = cv2.aruco.CORNER_REFINE_SUBPIX
    detector = cv2.aruco.ArucoDetector(_DICTIONARY, settings)
    outlines, ids, _ = detector.detectMarkers(np.asarray(picture.convert("L")))
    numbers = [] if ids is None else ids.ravel().tolist()
    centres = {}
    for outline, number in zip(outlines, numbers, strict=True):
        if number < len(CENTRES) and numbers.count(number) == 1:
            top_left, top_right, bottom_right, bottom_left = np.column_stack([outline.reshape(4, 2) + 0.5, np.ones(4)])
            crossing = np.cross(np.cross(top_left, bottom_right), np.cross(top_right, bottom_left))  # of the diagonals
            centres[int(number)] = crossing[:2] / crossing[2]
    return centres


def _triangulate_markers(views: Sequence[CameraView]) -> dict[int, Array]:
    """The centre (3,) in the views' world of each marker that at least three views show."""
    origins = defaultdict(list)
    directions = defaultdict(list)
    for view in views:
        for number, pixel in find_markers(view.picture()).items():
            origins[number].append(view.position)
            directions[number].append(view.rays(pixel[None])[0])
    return {
        number: triangulate(np.array(origins[number]), np.array(directions[number]))
        for number in origins
        if len(origins[number]) >= 3
    }


def locate_sheet(views: Sequence[CameraView]) -> Array | None:
    """The similarity (4, 4) from the views' world to the sheet's frame; None if too little of it is seen.

    The marker that fits worst is dropped until the rest fit, as long as 60% remain.
    """
    markers = _triangulate_markers(views)
    needed = max(MIN_MARKERS, 0.6 * len(markers))
    while len(markers) >= needed:
        numbers = list(markers)
        centres = CENTRES[numbers]
        if np.linalg.matrix_rank(np.cov(centres.T), 1e-6) < 2:
            break  # markers in a row fix no plane
        points = np.array(list(markers.values()))
        transform, placed, _ = trimesh.registration.procrustes(points, centres, reflection=False)
        residuals = np.linalg.norm(placed - centres, axis=1)
        if residuals.max() < MAX_RESIDUAL:
            return transform
        del markers[numbers[residuals.argmax()]]
    return None
