"""Sharing independent pieces of work among the processor's cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

MAX_THREADS = 8
"""Work of the sizes here gains little from more."""


def map_on_cores[Piece, Result](function: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    """The function's result for each piece. It gains where the function spends its time in a native library.

    A single piece runs in the caller's thread, so a controller beside the arm starts none.

    The pieces may share NumPy arrays that they only read, an onnxruntime session, and a Warp kernel that is loaded
    already. They must share no shapely geometry and no trimesh mesh, since even reading those fills their caches.
    """
    threads = min(len(pieces), len(os.sched_getaffinity(0)), MAX_THREADS)
    if threads <= 1:
        return list(map(function, pieces))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, pieces))
