"""How blurred a picture is, whatever it shows."""

import cv2
import numpy as np
from numpy.typing import NDArray

EDGE = 640
"""Pictures are judged at this size. In larger ones, noise passes for sharp edges."""
_REBLUR = 2.0
_EDGE_PERCENTILE = 99.7


def blur(grey: NDArray[np.uint8]) -> float:
    """The spread (sigma) of the strongest edges, in the direction where it is worst, as a share of the long side.

    Blurring an edge of spread s by r more lowers its slope by sqrt(1 + r² / s²), which gives s whatever the contrast.
    """
    shrink = min(1.0, EDGE / max(grey.shape))
    small = cv2.resize(grey.astype(np.float32), None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
    fine = cv2.GaussianBlur(small, (0, 0), 0.7)
    slopes = []
    for image in (fine, cv2.GaussianBlur(fine, (0, 0), _REBLUR)):
        across, down = (cv2.Sobel(image, cv2.CV_32F, *order)[::2, ::2] for order in ((1, 0), (0, 1)))
        ways = np.abs([across, down, across + down, across - down])
        slopes.append(np.percentile(ways, _EDGE_PERCENTILE, axis=(1, 2)))
    ratio = (slopes[0] / np.maximum(slopes[1], 1e-6)).min()
    return float(_REBLUR / np.sqrt(max(ratio**2 - 1, 1e-3)) / max(small.shape))
