"""How blurred a picture is, whatever it shows."""

import cv2
import numpy as np
from numpy.typing import NDArray

EDGE = 640
"""Pictures are judged with their long side at this size [px]. In larger ones, noise passes for sharp edges."""
_REBLUR = 2.0
_EDGE_PERCENTILE = 99.7


def _strongest_slopes(image: np.ndarray) -> np.ndarray:
    """The slope of the strongest edges across, down and along both diagonals."""
    across = cv2.Sobel(image, cv2.CV_32F, 1, 0)[::2, ::2]
    down = cv2.Sobel(image, cv2.CV_32F, 0, 1)[::2, ::2]
    slopes = np.abs([across, down, across + down, across - down])
    return np.percentile(slopes, _EDGE_PERCENTILE, axis=(1, 2))


def blur(grey: NDArray[np.uint8]) -> float:
    """The spread (sigma) of the strongest edges, in the direction where it is worst, as a share of the long side.

    Blurring an edge of spread s by r more lowers its slope by sqrt(1 + r² / s²), which gives s whatever the contrast.
    """
    shrink = min(1.0, EDGE / max(grey.shape))
    small = cv2.resize(grey.astype(np.float32), None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
    fine = cv2.GaussianBlur(small, (0, 0), 0.7)
    reblurred = cv2.GaussianBlur(fine, (0, 0), _REBLUR)
    ratio = (_strongest_slopes(fine) / np.maximum(_strongest_slopes(reblurred), 1e-6)).min()
    return float(_REBLUR / np.sqrt(max(ratio**2 - 1, 1e-3)) / max(small.shape))
