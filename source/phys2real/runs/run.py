"""The run folder: what `train` and `export` write, and everything else reads. All paths in it are relative."""

import hashlib
import os
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from phys2real.errors import InputError
from phys2real.files import read_record, write_record
from phys2real.objects.digest import outline_digest
from phys2real.objects.model import MESH_FILE, OBJECT_FILE, PICTURE_FILE, USD_FILE, PushObject
from phys2real.runs.info import Curves, Graph, Learner, Phase, RunInfo
from phys2real.runs.migrations import graph_holds_outline
from phys2real.task.areas import Workspace
from phys2real.task.file import read_task
from phys2real.task.scene import Scene
from phys2real.task.settings import TaskSettings

SHIPPED_RUNS = Path(__file__).parents[1] / "shipped_runs"
RUN_FILE = "run.json"
CURVES_FILE = "curves.json"
TASK_FILE = "task.toml"
OBJECT_FOLDER = "object"
PARENT_FOLDER = "parent"
"""In a run that was fine-tuned in a twin: as much of the old run as it takes to compare the two."""
ISAAC_LAB_CONFIG = "params/env.yaml"
"""What marks a folder as a log of `isaaclab train`, which holds a run.json of its own kind."""
_REMEDY = "Restore the run from a copy, or train it again."


@dataclass(frozen=True)
class Run:
    """A trained policy, and the task that it is being used in."""

    folder: Path
    info: RunInfo
    """The run as it is stored."""
    obj: PushObject
    changed_settings: TaskSettings | None = None
    """The task, if it is not the one that was trained."""
    cell_workspace: Workspace | None = None
    """Where an arm's cell lets the rod go. It changes the scene, and not which goals are accepted."""

    @classmethod
    def open(cls, name_or_folder: str | os.PathLike[str], *, finished: bool = True) -> "Run":
        """The run in this folder, or else the shipped one of this name."""
        folder = _find(os.fspath(name_or_folder))
        info = read_record(folder / RUN_FILE, RunInfo, _REMEDY)
        run = cls(folder, info, read_record(folder / OBJECT_FOLDER / OBJECT_FILE, PushObject, _REMEDY))
        if finished and not info.graphs:
            raise InputError(
                f"{folder} has not finished training. Run its train command again, or train with --resume."
            )
        if not run._has_its_own_object():
            raise InputError(
                f"{run.object_folder} does not hold the object that this run was trained on ({info.object}): the "
                "outline differs. Put that object back, or train a run for this one."
            )
        return run

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def settings(self) -> TaskSettings:
        return self.changed_settings or self.info.settings

    @property
    def scene(self) -> Scene:
        """The object, the pusher and the workspace, as one row in NumPy."""
        return Scene.of(self.obj, self.settings.pusher, self.workspace)

    @property
    def workspace(self) -> Workspace:
        return self.cell_workspace or self.settings.workspace

    @property
    def object_folder(self) -> Path:
        return self.folder / OBJECT_FOLDER

    def with_settings(self, **changes: Any) -> "Run":
        """The same policy in another world. Nothing is checked, since that world may be one it cannot be trained in."""
        return replace(self, changed_settings=self.settings.model_copy(update=changes))

    def with_task(self, task_file: str | Path | None) -> "Run":
        """The same policy in its task as a task file changes it. What is built into the graphs stays as it is."""
        if task_file is None:
            return self
        settings = read_task(Path(task_file), self.settings)
        built_in = {name: getattr(self.settings, name) for name in ("window", "observations", "correction")}
        return replace(self, changed_settings=settings.model_copy(update=built_in))

    def departures(self) -> list[str]:
        """Warnings of where the task is not what the policy was trained for, and a policy cannot tell."""
        trained = self.info.settings
        settings = self.settings
        warnings = []
        if (settings.rate, settings.max_step) != (trained.rate, trained.max_step):
            warnings.append(f"{self.name} was trained at {trained.rate:g} Hz, with steps of {trained.max_step:g} m.")
        if abs(settings.pusher.radius - trained.pusher.radius) > 0.001:
            warnings.append(f"{self.name} was trained with a rod of radius {trained.pusher.radius:g} m.")
        is_other_scene = (settings.pusher.radius, settings.workspace) != (trained.pusher.radius, trained.workspace)
        if is_other_scene and not self.info.graphs_take_scene:
            warnings.append(
                f"{self.name} is of format 1, so its policy cannot be told of another rod or workspace. To renew its "
                "graphs, repeat its train command with --resume."
            )
        return warnings

    def checkpoint(self, phase_name: str) -> Path:
        return self.folder / "checkpoints" / f"{phase_name}.pt"

    def final_phase(self, learner: Learner) -> Phase:
        phases = [phase for phase in self.info.phases if phase.learner == learner]
        if not phases:
            raise InputError(f"{self.folder / RUN_FILE} lists no {learner} phase. {_REMEDY}")
        return phases[-1]

    def final_checkpoint(self, learner: Learner) -> Path:
        return self.checkpoint(self.final_phase(learner).name)

    def graph_path(self, name: Graph) -> Path:
        return self.folder / f"{name}.onnx"

    def read_graph(self, name: Graph) -> bytes:
        """The ONNX file, checked: a graph with one wrong weight would still load, and would move the arm."""
        path = self.graph_path(name)
        graph = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(graph).hexdigest() != self.info.graphs.get(name):
            raise InputError(f"{path} is missing or damaged. {_REMEDY}")
        return graph

    def read_curves(self) -> Curves:
        return read_record(self.folder / CURVES_FILE, Curves, _REMEDY)

    def write_info(self) -> None:
        write_record(self.folder / RUN_FILE, self.info)

    def copy_object_from(self, object_folder: Path) -> None:
        """Give a new run its own copy of the object."""
        self.object_folder.mkdir(parents=True)
        for name in (OBJECT_FILE, USD_FILE, MESH_FILE, PICTURE_FILE):
            if (object_folder / name).is_file():
                shutil.copyfile(object_folder / name, self.object_folder / name)

    def _has_its_own_object(self) -> bool:
        if self.info.outline is not None:
            return self.info.outline == outline_digest(self.obj)
        if "policy" not in self.info.graphs or self.info.graphs_take_scene:
            return True
        return graph_holds_outline(self.read_graph("policy"), self.obj.outline)


def default_run_folder(object_folder: Path) -> Path:
    return Path("runs", object_folder.resolve().name)


def _find(name: str) -> Path:
    folder = Path(name)
    if (folder / ISAAC_LAB_CONFIG).is_file():
        raise InputError(
            f"{name} is a log of `isaaclab train`, not a run. Make a run of it: "
            f"phys2real export {shlex.quote(name)} --out RUN"
        )
    if (folder / RUN_FILE).exists():
        return folder
    shipped = {path.parent.name: path.parent for path in sorted(SHIPPED_RUNS.glob(f"*/{RUN_FILE}"))}
    if name not in shipped:
        raise InputError(
            f"{name!r} is not a run. Give a folder from `train` or `export`, which holds {RUN_FILE}, "
            f"or one of: {', '.join(shipped)}."
        )
    return shipped[name]
