"""Learning a method's own policy from demonstrations, into a copy of a run."""

import hashlib
import math
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from phys2real.commands.options import require_seed
from phys2real.control.registry import find_method
from phys2real.core.errors import DiskFullError, InputError, Phys2RealError
from phys2real.core.files import new_folder, require_free, require_writable, reserved_space, write_whole
from phys2real.core.logs.reading import Log, read_log, require_log_count
from phys2real.core.plugins import load
from phys2real.core.terminal import Progress, note
from phys2real.estimation.system_id.analysis import doubts_about_object
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.evaluation.logged_trials import choose_pusher
from phys2real.evaluation.storage import LOGS_FOLDER
from phys2real.geometry.poses import without_offset
from phys2real.hardware.records import SETTINGS_FILE
from phys2real.learning.demonstrations import demonstrations_of
from phys2real.objects.model import PushObject, outline_digest, same_outline
from phys2real.runs.info import Imitation
from phys2real.runs.replay_list import REPLAYS_FILE
from phys2real.runs.run import Run
from phys2real.viewer.replays import read_replays

STEPS = 10_000
MAX_STEPS = 10_000_000
_GRAPH_BYTES = 2_000_000
"""The space that is held for the learned graph. That of `diffusion` takes 1.5 MB."""
_BLOCK_BYTES = 4096
"""A file or folder may take this much more of a disk than its size."""
_MOST_CHECKED_LOGS = 20
"""Of more logs than this, so many are held against the object's outline, evenly spread."""
_MOST_PRINTED_WARNINGS = 5


@dataclass(frozen=True)
class Imitated:
    """A run that has learned one more method. It can be given wherever a run's folder can."""

    folder: Path
    method: str
    imitation: Imitation
    warnings: tuple[str, ...] = ()
    """Doubts about the demonstrations, and what was left out of them."""

    def __fspath__(self) -> str:
        return str(self.folder)

    def to_json(self) -> dict[str, Any]:
        """What `phys2real imitate --json` prints."""
        learned = self.imitation.model_dump(exclude={"outline"})
        return {"run": str(self.folder), "method": self.method, **learned, "warnings": list(self.warnings)}


def imitate(
    logs: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    run: str | os.PathLike[str] = "any",
    object: str | Path | None = None,
    method: str = "diffusion",
    steps: int = STEPS,
    seed: int = 0,
    pusher_radius: float | None = None,
) -> Imitated:
    """Copy `run` to `out`, with `method` learned for one object from push logs, or folders of them.

    The arguments are those of `phys2real imitate`. Each episode's goal is taken to be where its object ended.

    Raises:
        InputError: An argument or a log cannot be used, as when its targets are not positions of the pusher.
        DiskFullError: The disk of `out` has no space for the run. That is known before the training begins.
    """
    definition = find_method(method)
    if definition.learner is None:
        raise InputError(f"The method {method!r} does not learn from demonstrations. Give --method diffusion.")
    if not 1 <= steps <= MAX_STEPS:
        raise InputError(f"--steps must be from 1 to {MAX_STEPS:,}, not {steps:,}.")
    require_seed(seed)
    base = Run.open(run).with_object(object)
    obj = base.obj
    folder = Path(out)
    require_free(folder)
    require_writable(folder, "Choose another --out.")
    if folder.resolve().is_relative_to(base.folder.resolve()):
        raise InputError(f"{folder} is inside the run that is copied into it. Choose another --out.")

    files = _log_files(logs, obj)
    pusher = choose_pusher(pusher_radius, files, base.settings.pusher)
    setup = TrainingSetup(os.fspath(run), obj, base.settings, pusher.radius, base, pusher.out_of_round, pusher.shape)
    read_logs = [read_log(path, obj.gyration_radius, in_full=True) for path in files]
    for log in read_logs:
        if log.target_fault is not None:
            raise InputError(f"{log.target_fault} Or remove both columns, and the pusher's own motion is imitated.")
    episodes = [episode for log in read_logs for episode in log.episodes]
    corrected = [replace(each, pose=without_offset(each.pose, base.settings.correction)) for each in episodes]
    warnings = [warning for log in read_logs for warning in log.warnings]
    _print_warnings(warnings)
    demonstrations = demonstrations_of(corrected, base.settings.period)
    doubts = _doubts([log for log in read_logs if not files[log.path]], setup)
    if left_out := len(episodes) - len(demonstrations):
        doubts.append(f"{left_out} episode(s) are left out, since the object does not move in them.")
    _print_warnings(doubts)

    copy_bytes = sum(path.stat().st_size + _BLOCK_BYTES for path in base.folder.rglob("*"))
    with reserved_space(folder, copy_bytes + _GRAPH_BYTES), Progress() as progress:
        learn = load(definition.learner)
        graph = learn(obj, demonstrations, steps, seed, lambda done: progress.show(method, done, steps))
    imitation = Imitation(
        object=obj.name, outline=outline_digest(obj), demonstrations=len(demonstrations), steps=steps, seed=seed
    )
    _write_or_rescue(folder, partial(_write_run, base, definition.graphs[0], graph, imitation))
    return Imitated(folder, method, imitation, (*warnings, *doubts))


def _print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings[:_MOST_PRINTED_WARNINGS]:
        note(f"Warning: {warning}")
    if len(warnings) > _MOST_PRINTED_WARNINGS:
        note(f"--json lists {len(warnings) - _MOST_PRINTED_WARNINGS:,} more warning(s).")


def _doubts(logs: Sequence[Log], setup: TrainingSetup) -> list[str]:
    """A warning for each checked log whose pushes do not meet the outline of the setup's object."""
    checked = logs[:: max(1, math.ceil(len(logs) / _MOST_CHECKED_LOGS))]
    return [doubt for log in checked for doubt in doubts_about_object(log.path, log.episodes, setup)]


def _write_run(base: Run, name: str, graph: bytes, imitation: Imitation, folder: Path) -> None:
    """Write into a new `folder` a copy of `base` that also has the ONNX `graph` of this `name`."""
    changes = {
        "graphs": base.info.graphs | {name: hashlib.sha256(graph).hexdigest()},
        "imitations": base.info.imitations | {name: imitation},
    }
    with new_folder(folder) as scratch:
        shutil.copytree(base.folder, scratch, dirs_exist_ok=True, copy_function=shutil.copyfile)
        copy = replace(base, folder=scratch, info=base.info.model_copy(update=changes))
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


def _log_files(logs: str | Path | Sequence[str | Path], obj: PushObject) -> dict[Path, bool]:
    """Each push log, and whether the records of its folder show that it is a log of `obj`."""
    files: dict[Path, bool] = {}
    for path in map(Path, [logs] if isinstance(logs, str | os.PathLike) else logs):
        files |= dict.fromkeys(_logs_in(path, obj), _has_records(path)) if path.is_dir() else {path: False}
    require_log_count(len(files))
    return files


def _has_records(folder: Path) -> bool:
    """Whether `eval` or `deploy` wrote the folder."""
    return (folder / REPLAYS_FILE).is_file() or (folder / SETTINGS_FILE).is_file()


def _logs_in(folder: Path, obj: PushObject) -> list[Path]:
    """Of `eval` and `deploy`, the trials that succeeded with this object; and else all the CSV files."""
    if (folder / REPLAYS_FILE).is_file() and not (folder / LOGS_FOLDER).is_dir():
        raise InputError(f"{folder} keeps only a few trials to replay. Run that `eval` again with --record.")
    if not _has_records(folder):
        if files := sorted(folder.glob("*.[cC][sS][vV]")):
            return files
        raise InputError(f"{folder} holds no push log. Give CSV files, or a folder from `eval --record` or `deploy`.")
    trials = read_replays(folder).trials
    own = [trial for trial in trials if same_outline(trial.scenery.obj, obj)]
    if not own:
        raise InputError(f"{folder} is of {trials[0].scenery.obj.name}, and not of {obj.name}. Give that object.")
    successes = [trial.log for trial in own if trial.success]
    if not successes:
        raise InputError(f"No trial in {folder} succeeded. Give demonstrations that reach their goals.")
    if len(successes) < len(own):
        note(f"Leaving out {len(own) - len(successes)} trial(s) of {folder} that failed.")
    return successes
