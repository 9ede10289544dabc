"""Imitation learning: adding a policy that is learned from demonstrations to a copy of a run."""

import hashlib
import shutil
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from phys2real.control.registry import find_method
from phys2real.core.errors import DiskFullError, InputError, Phys2RealError
from phys2real.core.files import new_folder, reserved_space, write_whole
from phys2real.core.plugins import load
from phys2real.core.terminal import Progress
from phys2real.learning.demonstrations import Demonstration
from phys2real.objects.model import outline_digest
from phys2real.runs.info import Imitation
from phys2real.runs.run import ConfiguredRun

_GRAPH_BYTES = 2_000_000
"""The disk space that is reserved for the learned ONNX model. That of `diffusion` takes 1.5 MB."""
_BLOCK_BYTES = 4096
"""A file or folder may take this much more disk space than its size."""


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
