"""Structure from motion with pycolmap: where each frame was taken from."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from phys2real.scanning.colmap import pycolmap
from phys2real.scanning.frames import Frame
from phys2real.scanning.stages import ShowProgress

MIN_REGISTERED_SHARE = 0.9
"""The share of the frames that must register, or wider matching is tried."""
NEIGHBOURS = 5
"""A video's frame is first matched with this many of those that follow it."""
_PAIRS_AT_ONCE = 120


def _stoppable(work: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a COLMAP function in another thread, and cancel it on Ctrl-C, which reaches only the main thread."""
    token = pycolmap.CancellationToken()
    with ThreadPoolExecutor(1) as thread:
        # An executor does not wait for a thread whose start was interrupted, so the thread starts before the work.
        thread.submit(time.sleep, 0).result()
        try:
            return thread.submit(work, *arguments, **options, cancellation_token=token).result()
        finally:
            token.cancel()


def _extract(database: Path, folder: Path, frames: Sequence[Frame], fine: bool, report: Callable[[int], None]) -> None:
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
            _stoppable(pycolmap.extract_features, database, folder, batch, pycolmap.CameraMode.SINGLE, reader, options)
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
        _stoppable(pycolmap.match_image_pairs, database, pairing_options=pairing, verification_options=verification)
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
    models = _stoppable(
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


def reconstruct(
    folder: Path, frames: Sequence[Frame], in_order: bool, seed: int, show: ShowProgress
) -> pycolmap.Reconstruction:
    """The COLMAP model that registers most of the `frames` in `folder`. A video's frames are `in_order`."""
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
