"""The run folder: what `train` and `export` write, and everything else reads. All paths in it are relative."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from numpy.typing import ArrayLike

from phys2real.core.errors import InputError
from phys2real.core.files import read_record, write_record
from phys2real.core.migrations import graph_holds_outline, graphs_of_parent
from phys2real.core.text import printable
from phys2real.objects.model import (
    COLOURED_FILE,
    MESH_FILE,
    OBJECT_FILE,
    PICTURE_FILE,
    USD_FILE,
    PushObject,
    copy_object,
    find_object,
    load_object,
    object_of_outline,
    outline_digest,
    same_outline,
)
from phys2real.objects.shapes import ANY, GeneratedShapes, ObjectSource
from phys2real.runs.info import Curves, Graph, Learner, Phase, RunInfo
from phys2real.task.file import read_task
from phys2real.task.scene import GoalYaw, Scene
from phys2real.task.settings import TaskSettings, Variety
from phys2real.task.workspace import Workspace

SHIPPED_RUNS = Path(__file__).parents[1] / "shipped_runs"
RUN_FILE = "run.json"
CURVES_FILE = "curves.json"
TASK_FILE = "task.toml"
OBJECT_FOLDER = "object"
OBJECTS_FOLDER = "objects"
"""In a run of several objects: a folder for each."""
PARENT_FOLDER = "parent"
"""In a run that was fine-tuned in a twin: as much of the old run as it takes to compare the two."""
ISAAC_LAB_CONFIG = "params/env.yaml"
"""What marks a folder as a log of `isaaclab train`, which holds a run.json of its own kind."""
_BUILT_IN = ("window", "observations", "correction", "frame", "variety")
_REMEDY = "Restore the run from a copy, or train it again."

type GivenObject = str | os.PathLike[str] | ArrayLike
"""An object's folder, the name of a built-in one, or the corners (x, y) of an outline [m]."""


@dataclass(frozen=True)
class Run:
    """A trained policy, and the task that it is being used in."""

    folder: Path
    info: RunInfo
    """The run as it is stored."""
    pushed: PushObject | None
    """Its object. A run that takes any has none until `with_object`."""
    changed_settings: TaskSettings | None = None
    """The task, if it is not the one that was trained."""
    cell_workspace: Workspace | None = None
    """Where an arm's cell lets the rod go. It changes the scene, and not which goals are accepted."""
    pushed_folder: Path | None = None
    """Where the object's files are, if they are not in the run."""

    @classmethod
    def open(cls, name_or_folder: str | os.PathLike[str], *, finished: bool = True) -> "Run":
        """The run in this folder, or else the shipped one of this name."""
        folder = _find(os.fspath(name_or_folder))
        info = read_record(folder / RUN_FILE, RunInfo, _REMEDY)
        description = folder / OBJECT_FOLDER / OBJECT_FILE
        run = cls(folder, info, None if info.takes_any_object else read_record(description, PushObject, _REMEDY))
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
        return printable(self.folder.resolve().name)

    @property
    def obj(self) -> PushObject:
        if self.pushed is None:
            raise InputError(
                f"The run {self.name} pushes any object, so it must be told which. "
                "Give --object OBJECT, or in Python object=, with a folder, a built-in name or an outline."
            )
        return self.pushed

    @property
    def settings(self) -> TaskSettings:
        return self.changed_settings or self.info.settings

    @cached_property
    def scene(self) -> Scene:
        """The object, the pusher and the workspace, as one row in NumPy."""
        return Scene.of(self.obj, self.settings.pusher, self.workspace, self.settings.goal_yaw)

    @property
    def workspace(self) -> Workspace:
        return self.cell_workspace or self.settings.workspace

    @property
    def object_folder(self) -> Path:
        return self.pushed_folder or self.folder / OBJECT_FOLDER

    @property
    def trained_folders(self) -> list[Path]:
        """The folders of the objects that it was trained on. There are none for generated shapes."""
        if self.info.objects is None:
            return [self.folder / OBJECT_FOLDER]
        return [self.folder / OBJECTS_FOLDER / name for name in self.info.objects]

    def training_objects(self, seed: int) -> ObjectSource:
        """What a phase trains on. Generated shapes depend on the `seed`."""
        if not self.info.takes_any_object:
            return self.object_folder
        return self.trained_folders or GeneratedShapes(seed, (self.settings.variety or Variety()).size)

    def with_object(self, given: GivenObject | None) -> "Run":
        """The policy on one table, with an object's folder, name or outline. A run of one object takes no other."""
        if given is None and not self.info.takes_any_object:
            return self
        if given is None:
            obj, folder = self.obj, self.pushed_folder
        elif isinstance(given, str | os.PathLike):
            folder = find_object(os.fspath(given))
            obj = load_object(folder)
        else:
            obj, folder = object_of_outline(given), None
        if self.info.takes_any_object:
            return replace(self, pushed=obj, pushed_folder=folder).with_settings(variety=None)
        if not same_outline(obj, self.obj):
            raise InputError(
                f"The run {self.name} was trained on {self.obj.name} alone, and cannot push another outline "
                f"({obj.name}). Use the run `any`, or train one for that object."
            )
        return self

    def with_goal_yaw(self, goal_yaw: GoalYaw | None) -> "Run":
        if goal_yaw is None:
            return self
        if goal_yaw not in (choices := get_args(GoalYaw.__value__)):
            raise InputError(f"Unknown goal_yaw {goal_yaw!r:.80}. Choose from: {', '.join(choices)}.")
        return self.with_settings(goal_yaw=goal_yaw)

    def with_settings(self, **changes: Any) -> "Run":
        """The same policy in another world. Nothing is checked, since that world may be one it cannot be trained in."""
        return replace(self, changed_settings=self.settings.model_copy(update=changes))

    def with_task(self, task_file: str | Path | None) -> "Run":
        """The same policy in its task as a task file changes it. What is built into the graphs stays as it is."""
        if task_file is None:
            return self
        settings = read_task(Path(task_file), self.settings)
        built_in = {name: getattr(self.settings, name) for name in _BUILT_IN}
        return replace(self, changed_settings=settings.model_copy(update=built_in))

    def open_parent(self) -> "Run | None":
        """For a run that was fine-tuned in a twin: the teacher that it came from, with this run's object."""
        if not (self.folder / PARENT_FOLDER).is_dir():
            return None
        parent = Run.open(self.folder / PARENT_FOLDER)
        graphs = graphs_of_parent(parent.info.graphs, parent.folder)
        return replace(parent, info=parent.info.model_copy(update={"graphs": graphs})).with_object(self.object_folder)

    def checkpoint(self, phase_name: str) -> Path:
        return self.folder / "checkpoints" / f"{phase_name}.pt"

    def final_phase(self, learner: Learner) -> Phase:
        phases = [phase for phase in self.info.phases if phase.learner == learner and not phase.has_obstacles]
        if not phases:
            raise InputError(f"{self.folder / RUN_FILE} lists no {learner} phase. {_REMEDY}")
        return phases[-1]

    def final_checkpoint(self, learner: Learner) -> Path:
        return self.checkpoint(self.final_phase(learner).name)

    def has_graph(self, name: Graph) -> bool:
        """One that was learned from demonstrations counts only with the object that they were of."""
        imitation = self.info.imitations.get(name)
        is_for_object = imitation is None or self.pushed is None or imitation.outline == outline_digest(self.pushed)
        return name in self.info.graphs and is_for_object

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

    def copy_objects_from(self, object_folders: Sequence[Path]) -> None:
        """Give a new run its own copy of each object."""
        for original, copy in zip(object_folders, self.trained_folders, strict=True):
            copy_object(original, copy, (OBJECT_FILE, USD_FILE, MESH_FILE, COLOURED_FILE, PICTURE_FILE))

    def _has_its_own_object(self) -> bool:
        if self.info.takes_any_object:
            return True
        if self.info.outline is not None:
            return self.info.outline == outline_digest(self.obj)
        if "policy" not in self.info.graphs or self.info.graphs_take_scene:
            return True
        return graph_holds_outline(self.read_graph("policy"), self.obj.outline)


def default_run_folder(*object_folders: Path) -> Path:
    return Path("runs", joint_name([folder.resolve().name for folder in object_folders]))


def joint_name(names: Sequence[str]) -> str:
    """What a run of these objects is called."""
    return "+".join(names if len(names) <= 3 else [*names[:2], f"{len(names) - 2}-more"]) or ANY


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
