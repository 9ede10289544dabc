"""Learning a method's own policy from demonstrations, into a copy of a run."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from phys2real.api.options import require_seed
from phys2real.episodes.demonstrations import demonstrations_of
from phys2real.episodes.log_reading import read_log, require_log_count
from phys2real.errors import InputError
from phys2real.evaluation.records import LOGS_FOLDER
from phys2real.files import new_folder, require_free, require_writable, write_whole
from phys2real.geometry.offsets import without_offset
from phys2real.methods.registry import find_method
from phys2real.objects.digest import outline_digest, same_outline
from phys2real.objects.model import PushObject
from phys2real.plugins import load
from phys2real.robot.records import SETTINGS_FILE
from phys2real.runs.info import Imitation
from phys2real.runs.replay_list import REPLAYS_FILE
from phys2real.runs.run import Run
from phys2real.terminal import Progress, note
from phys2real.viewer.replays import read_replays

STEPS = 10_000
MAX_STEPS = 10_000_000


@dataclass(frozen=True)
class Imitated:
    """A run that has learned one more method. It can be given wherever a run's folder can."""

    folder: Path
    method: str
    imitation: Imitation

    def __fspath__(self) -> str:
        return str(self.folder)

    def to_json(self) -> dict[str, Any]:
        return {"run": str(self.folder), "method": self.method} | self.imitation.model_dump(exclude={"outline"})


def imitate(
    logs: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    run: str | os.PathLike[str] = "any",
    object: str | Path | None = None,
    method: str = "diffusion",
    steps: int = STEPS,
    seed: int = 0,
) -> Imitated:
    """Copy `run` to `out`, with `method` learned for one object from push logs, or folders of them.

    The arguments are those of `phys2real imitate`. Each episode's goal is taken to be where its object ended.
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

    read_logs = [read_log(path, obj.gyration_radius, in_full=True) for path in _log_files(logs, obj)]
    for warning in [warning for log in read_logs for warning in log.warnings][:5]:
        note(f"Warning: {warning}")
    episodes = [episode for log in read_logs for episode in log.episodes]
    corrected = [replace(each, pose=without_offset(each.pose, base.settings.correction)) for each in episodes]
    demonstrations = demonstrations_of(corrected, base.settings.period)
    if left_out := len(episodes) - len(demonstrations):
        note(f"Warning: {left_out} episode(s) are left out, since the object does not move in them.")

    with Progress() as progress:
        learn = load(definition.learner)
        graph = learn(obj, demonstrations, steps, seed, lambda done: progress.show(method, done, steps))
    name = definition.graphs[0]
    imitation = Imitation(
        object=obj.name, outline=outline_digest(obj), demonstrations=len(demonstrations), steps=steps, seed=seed
    )
    changes = {
        "graphs": base.info.graphs | {name: hashlib.sha256(graph).hexdigest()},
        "imitations": base.info.imitations | {name: imitation},
    }
    with new_folder(folder) as scratch:
        shutil.copytree(base.folder, scratch, dirs_exist_ok=True, copy_function=shutil.copyfile)
        copy = replace(base, folder=scratch, info=base.info.model_copy(update=changes))
        write_whole(copy.graph_path(name), graph)
        copy.write_info()
    return Imitated(folder, method, imitation)


def _log_files(logs: str | Path | Sequence[str | Path], obj: PushObject) -> list[Path]:
    paths = map(Path, [logs] if isinstance(logs, str | os.PathLike) else logs)
    files = [file for path in paths for file in (_logs_in(path, obj) if path.is_dir() else [path])]
    require_log_count(len(files))
    return list(dict.fromkeys(files))


def _logs_in(folder: Path, obj: PushObject) -> list[Path]:
    """Of `eval` and `deploy`, the trials that succeeded with this object; and else all the CSV files."""
    if (folder / REPLAYS_FILE).is_file() and not (folder / LOGS_FOLDER).is_dir():
        raise InputError(f"{folder} keeps only a few trials to replay. Run that `eval` again with --record.")
    if not ((folder / REPLAYS_FILE).is_file() or (folder / SETTINGS_FILE).is_file()):
        if files := sorted(folder.glob("*.[cC][sS][vV]")):
            return files
        raise InputError(f"{folder} holds no push log. Give CSV files, or a folder from `eval --record` or `deploy`.")
    trials = read_replays(folder).trials
    own = [trial for trial in trials if same_outline(trial.setting.obj, obj)]
    if not own:
        raise InputError(f"{folder} is of {trials[0].setting.obj.name}, and not of {obj.name}. Give that object.")
    successes = [trial.log for trial in own if trial.success]
    if not successes:
        raise InputError(f"No trial in {folder} succeeded. Give demonstrations that reach their goals.")
    if len(successes) < len(own):
        note(f"Leaving out {len(own) - len(successes)} trial(s) of {folder} that failed.")
    return successes
