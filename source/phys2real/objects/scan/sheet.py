"""The printed marker sheet, which gives a scan its scale and its table.

The sheet's frame has its origin in the middle, x to the right, y to the top of the page and z up, in metres.
"""

import io
from collections.abc import Sequence

import cv2
import numpy as np
import trimesh
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from phys2real.objects.scan.options import RULER
from phys2real.objects.scan.view import Array, View, meeting_point

PAPER = (0.210, 0.297)
"""A4. What is printed also fits on Letter."""
MARKER = 0.024
CENTRES = np.array([(0.040 * column, 0.044 * (2.5 - row), 0.0) for row in range(6) for column in range(-2, 3)])
"""Of each marker, by its number. They fill the page, so that some stay in view whatever lies on it."""
MIN_MARKERS = 4
MAX_MISS = 0.0015
"""How far a marker may be from its place on a flat sheet [m]."""
_DICTIONARY = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50)  # not the tags that `deploy` tracks
_DOTS_PER_METRE = 12_000


def draw_sheet() -> Image.Image:
    def dots(x: float, y: float) -> tuple[int, int]:
        return round((PAPER[0] / 2 + x) * _DOTS_PER_METRE), round((PAPER[1] / 2 - y) * _DOTS_PER_METRE)

    page = Image.new("L", dots(PAPER[0] / 2, -PAPER[1] / 2), 255)
    pen = ImageDraw.Draw(page)
    # Markers all look alike to a feature matcher. Specks that never repeat place the cameras on a plain table.
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(504, 380)), 2.2)
    specks = Image.fromarray(noise.astype(np.float32)).resize((12 * 190, 12 * 252), Image.Resampling.BICUBIC)
    page.paste(
        Image.fromarray(np.where(np.asarray(specks) > 0.6 * noise.std(), 170, 255).astype(np.uint8)),
        dots(-0.095, 0.126),
    )
    for number, (x, y, _) in enumerate(CENTRES):
        quiet = MARKER / 2 + 0.003
        pen.rectangle([dots(x - quiet, y + quiet), dots(x + quiet, y - quiet)], fill=255)
        marker = cv2.aruco.generateImageMarker(_DICTIONARY, number, round(MARKER * _DOTS_PER_METRE))
        page.paste(Image.fromarray(marker), dots(x - MARKER / 2, y + MARKER / 2))
    pen.line([dots(-RULER / 2, -0.129), dots(RULER / 2, -0.129)], fill=0, width=4)
    for end in (-RULER / 2, RULER / 2):
        pen.line([dots(end, -0.127), dots(end, -0.131)], fill=0, width=4)
    words = f"Phys2Real marker sheet 1. Print at 100%: the line at the foot must be {1000 * RULER:.0f} mm long."
    pen.text(dots(0, 0.1295), words, fill=0, font=ImageFont.load_default(44), anchor="mm")
    return page


def sheet_pdf() -> bytes:
    pdf = io.BytesIO()
    draw_sheet().save(pdf, "PDF", resolution=0.0254 * _DOTS_PER_METRE, quality=95, title="Phys2Real marker sheet 1")
    return pdf.getvalue()


def find_markers(picture: Image.Image) -> dict[int, Array]:
    """The pixel at the centre of each marker. Blur rounds a marker's corners, but leaves its centre in place."""
    settings = cv2.aruco.DetectorParameters()
    settings.cornerRefinementMethod = cv2.aruco.CORNER_REFINE_SUBPIX
    outlines, numbers, _ = cv2.aruco.ArucoDetector(_DICTIONARY, settings).detectMarkers(
        np.asarray(picture.convert("L"))
    )
    centres = {}
    for outline, number in zip(outlines, found := [] if numbers is None else numbers.ravel().tolist(), strict=True):
        if number < len(CENTRES) and found.count(number) == 1:
            corners = np.column_stack([outline.reshape(4, 2) + 0.5, np.ones(4)])
            crossing = np.cross(np.cross(corners[0], corners[2]), np.cross(corners[1], corners[3]))
            centres[int(number)] = crossing[:2] / crossing[2]
    return centres


def locate_sheet(views: Sequence[View]) -> Array | None:
    """The similarity (4, 4) from the views' world to the sheet's frame; None if too little of it is seen."""
    sightings: dict[int, list[tuple[Array, Array]]] = {}
    for view in views:
        for number, pixel in find_markers(view.picture()).items():
            sightings.setdefault(number, []).append((view.position, view.rays(pixel[None])[0]))
    numbers = [number for number, lines in sightings.items() if len(lines) >= 3]
    if len(numbers) < MIN_MARKERS:
        return None
    points = np.array([meeting_point(*np.array(sightings[number]).transpose(1, 0, 2)) for number in numbers])
    centres = CENTRES[numbers]
    while len(points) >= max(MIN_MARKERS, 0.6 * len(numbers)):
        if np.linalg.matrix_rank(np.cov(centres.T), 1e-6) < 2:
            break  # markers in a row fix no plane
        transform, placed, _ = trimesh.registration.procrustes(points, centres, reflection=False)
        if (misses := np.linalg.norm(placed - centres, axis=1)).max() < MAX_MISS:
            return transform
        points, centres = (np.delete(each, misses.argmax(), axis=0) for each in (points, centres))
    return None
