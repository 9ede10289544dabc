"""Imitation learning: from push logs to demonstrations, and from those to a new policy in a copy of a run."""

import hashlib
import shutil
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phys2real.control.registry import find_method
from phys2real.core.episode import Episode
from phys2real.core.errors import DiskFullError, InputError, Phys2RealError
from phys2real.core.files import new_folder, reserved_space, write_whole
from phys2real.core.plugins import load
from phys2real.core.terminal import Progress
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Tolerance, within
from phys2real.objects.model import outline_digest
from phys2real.runs.info import Imitation
from phys2real.runs.run import ConfiguredRun

_GRAPH_BYTES = 2_000_000
"""The disk space that is reserved for the learned ONNX model. That of `diffusion` takes 1.5 MB."""
_BLOCK_BYTES = 4096
"""A file or folder may take this much more disk space than its size."""
LEAST_DEMONSTRATIONS = 10
MAX_STEPS = 2_000_000
"""The most control steps in all the demonstrations together."""
LEAST_MOTION: Tolerance = (0.01, 0.1)
"""An episode in which the object stays this near its start demonstrates nothing [m, rad]."""
_AT_REST: Tolerance = (0.004, 0.04)
_STEPS_AT_REST = 8
"""An episode is cut this many steps after the object has come to rest for good."""


class Demonstration(NamedTuple):
    """One episode. Each array has a row for each control step, and is in the robot's base frame [m, rad]."""

    pose: Array
    """The object's pose (n, 3)."""
    rod: Array
    """The pusher's position (n, 2)."""
    target: Array
    """The target (n, 2) to which the pusher was then sent."""


def demonstrations_of(episodes: Sequence[Episode], period: float) -> list[Demonstration]:
    """Resample the episodes in which the object moves, at one step every `period` [s]. Too few raise `InputError`."""
    if sum(episode.t[-1] - episode.t[0] for episode in episodes) / period > MAX_STEPS:
        raise InputError(f"The logs last more than {MAX_STEPS:,} control steps. Give fewer.")
    found = [_at_steps(episode, period) for episode in episodes if len(episode.seen) > 1]
    moving = [_until_at_rest(each) for each in found if not within(each.pose, each.pose[0], LEAST_MOTION).all()]
    if len(moving) >= LEAST_DEMONSTRATIONS:
        return moving
    counted = f"The logs hold {len(episodes)} episode(s)"
    if len(moving) < len(episodes):
        counted += f", and the object moves in {f'only {len(moving)}' if moving else 'none'} of them"
    raise InputError(f"{counted}. Give at least {LEAST_DEMONSTRATIONS} that reach a goal; 100 is usual.")


def _at_steps(episode: Episode, period: float) -> Demonstration:
    """Resample an episode. Where it has no targets, the pusher's position one period later is used instead."""
    seen = episode.seen
    t = np.arange(episode.t[seen[0]], episode.t[seen[-1]] + period / 100, period)
    poses = np.column_stack([episode.pose[seen, :2], np.unwrap(episode.pose[seen, 2])])
    target = _interpolated(t + period, episode.t, episode.rod)
    if episode.target is not None:
        # If the log's rate is above the policy's, the new target has been logged a tenth of a period later.
        logged = episode.target[np.searchsorted(episode.t, t + period / 10, side="right") - 1]
        target = np.where(np.isfinite(logged), logged, target)
    return Demonstration(_interpolated(t, episode.t[seen], poses), _interpolated(t, episode.t, episode.rod), target)


def _interpolated(at: Array, t: Array, values: Array) -> Array:
    return np.column_stack([np.interp(at, t, column) for column in values.T])


def _until_at_rest(demonstration: Demonstration) -> Demonstration:
    last_away = np.flatnonzero(~within(demonstration.pose, demonstration.pose[-1], _AT_REST)).max(initial=0)
    return Demonstration(*(values[: last_away + 1 + _STEPS_AT_REST] for values in demonstration))


def require_learner(method: str) -> str:
    """The import path of the function that trains a method on demonstrations, or an `InputError` if it has none."""
    learner = find_method(method).learner
    if learner is None:
        raise InputError(f"The method {method!r} does not learn from demonstrations. Give --method diffusion.")
    return learner


def imitate_into(
    folder: Path, base: ConfiguredRun, method: str, demonstrations: Sequence[Demonstration], steps: int, seed: int
) -> Imitation:
    """Train a method's policy on demonstrations, write it into a copy of a run, and return its record.

    Args:
        folder: A new folder for the copy.
        base: The run to copy, with the object of the demonstrations.
        method: The name of a method that has a `learner`.
        demonstrations: The episodes to imitate.
        steps: The number of gradient steps.
        seed: The random seed for the weights and the batches.

    Raises:
        DiskFullError: The disk has no space for the run. This is known before the training begins.
    """
    obj = base.obj
    copy_bytes = sum(path.stat().st_size + _BLOCK_BYTES for path in base.folder.rglob("*"))
    with reserved_space(folder, copy_bytes + _GRAPH_BYTES), Progress() as progress:
        learn = load(require_learner(method))
        graph = learn(obj, demonstrations, steps, seed, lambda done: progress.show(method, done, steps))
    imitation = Imitation(
        object=obj.name, outline=outline_digest(obj), demonstrations=len(demonstrations), steps=steps, seed=seed
    )
    _write_or_rescue(folder, partial(_write_run, base, find_method(method).graphs[0], graph, imitation))
    return imitation


def _write_run(base: ConfiguredRun, name: str, graph: bytes, imitation: Imitation, folder: Path) -> None:
    """Write into a new `folder` a copy of `base` that also has the ONNX `graph` of this `name`."""
    changes = {
        "graphs": base.info.graphs | {name: hashlib.sha256(graph).hexdigest()},
        "imitations": base.info.imitations | {name: imitation},
    }
    with new_folder(folder) as scratch:
        shutil.copytree(base.folder, scratch, dirs_exist_ok=True, copy_function=shutil.copyfile)
        copy = replace(base.trained, folder=scratch, info=base.info.model_copy(update=changes))
        write_whole(copy.graph_path(name), graph)
        copy.write_info()


def _write_or_rescue(folder: Path, write: Callable[[Path], None]) -> None:
    """Write the run into `folder`. If its disk has filled up after all, save the training in the temporary folder."""
    try:
        write(folder)
    except DiskFullError as error:
        with suppress(OSError, InputError):
            rescued = Path(tempfile.gettempdir(), f"phys2real-run-{uuid.uuid4().hex[:8]}")
            write(rescued)
            raise Phys2RealError(
                f"Cannot write {folder} ({error.strerror}). The finished run is in {rescued}: "
                "free some disk space, and move it."
            ) from None
        raise
