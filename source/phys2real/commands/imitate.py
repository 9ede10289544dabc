"""`phys2real imitate`, and `phys2real.imitate` in Python."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from phys2real.commands.config import (
    CommandConfig,
    json_option,
    logged_name_option,
    logs_argument,
    pusher_radius_option,
    python_function,
)
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError
from phys2real.core.files import require_free, require_writable
from phys2real.core.logs.reading import Log, read_log, require_log_count
from phys2real.core.logs.selection import pushes_in
from phys2real.core.options import option, seed_option
from phys2real.core.terminal import note
from phys2real.geometry.offsets import without_offset
from phys2real.learning.imitation import demonstrations_of
from phys2real.objects.model import PushObject, same_outline
from phys2real.runs.info import LOGS_FOLDER, REPLAYS_FILE, Imitation
from phys2real.runs.run import ConfiguredRun

if TYPE_CHECKING:
    from phys2real.estimation.system_id.training_setup import TrainingSetup

_MOST_CHECKED_LOGS = 20
"""At most this many logs, evenly spread, are checked against the object's outline."""
_MOST_PRINTED_WARNINGS = 5


@dataclass(frozen=True)
class Imitated:
    """A run that has learned one more method. It can be given wherever a run's folder can."""

    folder: Path
    method: str
    imitation: Imitation
    warnings: tuple[str, ...] = ()
    """Warnings about the demonstrations, and what was left out of them."""

    def __fspath__(self) -> str:
        return str(self.folder)

    def to_json(self) -> dict[str, Any]:
        """What `phys2real imitate --json` prints."""
        learned = self.imitation.model_dump(exclude={"outline"})
        return {"run": str(self.folder), "method": self.method, **learned, "warnings": list(self.warnings)}


@dataclass(frozen=True)
class ImitateConfig(CommandConfig):
    """Train a diffusion policy for one object on demonstrations, and add it to a copy of a run."""

    logs: tuple[Path, ...] = logs_argument(
        "Each episode must bring the object to a goal. Folders from `eval --record` or `deploy` work too."
    )
    _: KW_ONLY
    out: Path = option("A new folder for the run.", metavar="RUN")
    run: str = option(
        "The run to copy. It gives the task, and the other methods to compare with.", "any", metavar="RUN"
    )
    object: str | None = option("For a run that can push any object: the object in the logs.", None, metavar="OBJECT")
    name: str | None = logged_name_option()
    method: str = option(
        "The method to train: diffusion, or one of your own that has a `learner`.", "diffusion", metavar="METHOD"
    )
    steps: int = option("Number of gradient steps. 10,000 take about 6 minutes.", 10_000, within=(1, 10_000_000))
    seed: int = seed_option("Random seed for the weights and the batches.")
    pusher_radius: float | None = pusher_radius_option()
    json: bool = json_option()

    def imitate(self) -> Imitated:
        """Train a method for one object on demonstrations, and add it to a copy of a run.

        The goal of each episode is taken to be the object's last pose.

        Raises:
            InputError: An argument or a log cannot be used, as when its targets are not positions of the pusher.
            DiskFullError: The disk has no space for the run. This is known before the training begins.
        """
        from phys2real.estimation.system_id.training_setup import TrainingSetup
        from phys2real.evaluation.logged_trials import choose_pusher
        from phys2real.learning.imitation import imitate_into, require_learner

        require_learner(self.method)
        base = ConfiguredRun.open(self.run).with_object(self.object)
        obj = base.obj
        require_free(self.out)
        require_writable(self.out, "Choose another --out.")
        if self.out.resolve().is_relative_to(base.folder.resolve()):
            raise InputError(f"{self.out} is inside the run that is copied into it. Choose another --out.")

        files = _log_files(self.logs, obj)
        pusher = choose_pusher(self.pusher_radius, list(files), base.settings.pusher)
        setup = TrainingSetup(self.run, obj, base.settings, pusher.radius, base, pusher.out_of_round, pusher.shape)
        read_logs = [read_log(path, obj.gyration_radius, in_full=True) for path in files]
        read_logs = pushes_in(read_logs, obj.name, obj.height, self.name)
        for log in read_logs:
            if log.target_fault is not None:
                raise InputError(f"{log.target_fault} Or remove both columns, and the pusher's own motion is imitated.")
        episodes = [episode for log in read_logs for episode in log.episodes]
        corrected = [replace(each, pose=without_offset(each.pose, base.settings.twin.correction)) for each in episodes]
        warnings = [warning for log in read_logs for warning in log.warnings]
        _print_warnings(warnings)
        demonstrations = demonstrations_of(corrected, base.settings.period)
        of_demonstrations = _object_warnings(
            [log for log in read_logs if log.episodes[0].objects or not files[log.path]], setup
        )
        if left_out := len(episodes) - len(demonstrations):
            of_demonstrations.append(f"{left_out} episode(s) are left out, since the object does not move in them.")
        _print_warnings(of_demonstrations)

        imitation = imitate_into(self.out, base, self.method, demonstrations, self.steps, self.seed)
        return Imitated(self.out, self.method, imitation, (*warnings, *of_demonstrations))

    def main(self, stdout: TextIO) -> None:
        imitated = self.imitate()
        if self.json:
            print_json(stdout, imitated.to_json())
            return
        imitation = imitated.imitation
        print(
            f"Learned {self.method} for {imitation.object} from {imitation.demonstrations} demonstrations.", file=stdout
        )
        print(f"Run: {imitated.folder}", file=stdout)


imitate = python_function(ImitateConfig, ImitateConfig.imitate)


def _print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings[:_MOST_PRINTED_WARNINGS]:
        note(f"Warning: {warning}")
    if len(warnings) > _MOST_PRINTED_WARNINGS:
        note(f"--json lists {len(warnings) - _MOST_PRINTED_WARNINGS:,} more warning(s).")


def _object_warnings(logs: Sequence[Log], setup: "TrainingSetup") -> list[str]:
    """A warning for each checked log whose pushes do not meet the outline of the setup's object."""
    from phys2real.estimation.system_id.analysis import wrong_object_warnings

    checked = logs[:: max(1, math.ceil(len(logs) / _MOST_CHECKED_LOGS))]
    return [each for log in checked for each in wrong_object_warnings(log.path, log.episodes, setup)]


def _log_files(logs: Sequence[Path], obj: PushObject) -> dict[Path, bool]:
    """Each push log, and whether the records of its folder show that it is a log of `obj`."""
    files: dict[Path, bool] = {}
    for path in logs:
        files |= dict.fromkeys(_logs_in(path, obj), _has_records(path)) if path.is_dir() else {path: False}
    require_log_count(len(files))
    return files


def _has_records(folder: Path) -> bool:
    """Whether `eval` or `deploy` wrote the folder."""
    from phys2real.hardware.records import SETTINGS_FILE

    return (folder / REPLAYS_FILE).is_file() or (folder / SETTINGS_FILE).is_file()


def _logs_in(folder: Path, obj: PushObject) -> list[Path]:
    """In a folder from `eval` or `deploy`, the logs of the object's successful trials. In any other, all CSV files."""
    from phys2real.evaluation.logged_trials import arranged_logs
    from phys2real.viewer.replays import read_replays

    if (folder / REPLAYS_FILE).is_file() and not (folder / LOGS_FOLDER).is_dir():
        raise InputError(f"{folder} keeps only a few trials to replay. Run that `eval` again with --record.")
    if not _has_records(folder):
        if files := sorted(folder.glob("*.[cC][sS][vV]")):
            return files
        raise InputError(f"{folder} holds no push log. Give CSV files, or a folder from `eval --record` or `deploy`.")
    if arranged := arranged_logs(folder):
        return _successful(folder, arranged)
    trials = read_replays(folder).trials
    own = [trial for trial in trials if same_outline(trial.scenery.obj, obj)]
    if not own:
        raise InputError(f"{folder} is of {trials[0].scenery.obj.name}, and not of {obj.name}. Give that object.")
    return _successful(folder, {trial.log: trial.success for trial in own})


def _successful(folder: Path, own: Mapping[Path, bool]) -> list[Path]:
    """Those of a folder's logs whose trials succeeded."""
    successes = [log for log, success in own.items() if success]
    if not successes:
        raise InputError(f"No trial in {folder} succeeded. Give demonstrations that reach their goals.")
    if len(successes) < len(own):
        note(f"Leaving out {len(own) - len(successes)} trial(s) of {folder} that failed.")
    return successes
