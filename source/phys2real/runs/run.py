"""`Run`, a trained policy as its folder stores it, and `ConfiguredRun`, a run with the object and task it is used on.

`train` and `export` write a run. The controller, `eval` and `deploy` take a configured run. All paths in a run's folder
are relative, so the folder can be moved.

| Graph                   | Inputs                           | Outputs                              |
|-------------------------|----------------------------------|--------------------------------------|
| `policy.onnx`           | `frame`, `goal`, `com`           | `target`                             |
| `dr.onnx`               | `frame`, `goal`                  | `target`                             |
| `estimator.onnx`        | the last `window + 1` `frames`   | the centre of mass's `mean`, `sigma` |
| `diffusion.onnx`        | two `steps`, `goal`, `noise`     | `targets`                            |

A frame is a joined `Frame`. The fields of `Scene` that a graph reads are inputs too; in a run of one object they
default to the trained scene. `policy-obstacles.onnx` and `dr-obstacles.onnx` also read the scene's `obstacles`. Holding
still at the goal, routes and the push guard are part of `Controller`, and not of the graphs.
"""

import hashlib
import math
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
from phys2real.objects.contact_outline import as_met_by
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
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.objects.rocking import LEAST_SPEED, steady_speed, toppling_speed
from phys2real.objects.shapes import ANY, GeneratedShapes, ObjectSource
from phys2real.runs.info import Curves, Graph, Learner, Phase, RunInfo
from phys2real.task.file import TaskFile, read_task
from phys2real.task.protocol import TrialProtocol
from phys2real.task.scene import GoalYaw, Scene
from phys2real.task.settings import QUASI_STATIC_SPEED, USUAL_STROKE, TaskSettings, Variety
from phys2real.task.surroundings import Surroundings
from phys2real.task.twin import Focus, TwinFit
from phys2real.task.workspace import Workspace

SHIPPED_RUNS = Path(__file__).parents[1] / "shipped_runs"
RUN_FILE = "run.json"
CURVES_FILE = "curves.json"
TASK_FILE = "task.toml"
OBJECT_FOLDER = "object"
OBJECTS_FOLDER = "objects"
"""In a run of several objects, this holds a folder for each."""
PARENT_FOLDER = "parent"
"""In a run that was fine-tuned in a twin, this holds the original run's policy, to compare the two."""
ISAAC_LAB_CONFIG = "params/env.yaml"
"""This file marks a log folder of `isaaclab train`, whose own run.json is of another kind."""
_LEAD_SECONDS = 0.1
"""In a paced run, a target may be one step, and this much more time at top speed, ahead of the pusher [s]."""
_REMEDY = "Restore the run from a copy, or train it again."

type GivenObject = str | os.PathLike[str] | ArrayLike
"""An object's folder, the name of a built-in one, or the corners (x, y) of an outline [m]."""


@dataclass(frozen=True)
class Run:
    """What was trained: a folder of checkpoints and ONNX graphs, with the task and the objects they were trained on."""

    folder: Path
    info: RunInfo
    own_object: PushObject | None
    """The one object that the run can push, or None if it takes any."""

    @classmethod
    def open(cls, name_or_folder: str | os.PathLike[str], *, finished: bool = True) -> "Run":
        """Open the run in this folder, or else the shipped run of this name.

        It raises `InputError` if the run is damaged, or if it is still training and `finished` is true.
        """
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
        """`own_object`, for callers that need one. A run that takes any object raises `InputError`."""
        if self.own_object is None:
            raise InputError(
                f"The run {self.name} pushes any object, so it must be told which. "
                "Give --object OBJECT, or in Python object=, with a folder, a built-in name or an outline."
            )
        return self.own_object

    @property
    def settings(self) -> TaskSettings:
        return self.info.settings

    @property
    def object_folder(self) -> Path:
        """The folder of `own_object`."""
        return self.folder / OBJECT_FOLDER

    @property
    def trained_folders(self) -> list[Path]:
        """The folders of the objects that the run was trained on. There are none for generated shapes."""
        if self.info.objects is None:
            return [self.folder / OBJECT_FOLDER]
        return [self.folder / OBJECTS_FOLDER / name for name in self.info.objects]

    def training_objects(self, seed: int) -> ObjectSource:
        """Return the objects that a phase trains on. Generated shapes depend on the `seed`."""
        if not self.info.takes_any_object:
            return self.object_folder
        return self.trained_folders or GeneratedShapes(seed, (self.settings.variety or Variety()).size)

    def configured(self) -> "ConfiguredRun":
        """Return the run with the task that it was trained on, and with its own object if it has one."""
        return ConfiguredRun(self, self.info.task, self.own_object)

    def open_parent(self) -> "ConfiguredRun | None":
        """Return the run that this one was fine-tuned from in a twin, with this run's object; or None."""
        if not (self.folder / PARENT_FOLDER).is_dir():
            return None
        parent = Run.open(self.folder / PARENT_FOLDER)
        graphs = graphs_of_parent(parent.info.graphs, parent.folder)
        parent = replace(parent, info=parent.info.model_copy(update={"graphs": graphs}))
        return parent.configured().with_object(self.object_folder)

    def checkpoint(self, phase_name: str) -> Path:
        return self.folder / "checkpoints" / f"{phase_name}.pt"

    def final_phase(self, learner: Learner) -> Phase:
        """Return the learner's last phase without obstacles."""
        phases = [phase for phase in self.info.phases if phase.learner == learner and not phase.has_obstacles]
        if not phases:
            raise InputError(f"{self.folder / RUN_FILE} lists no {learner} phase. {_REMEDY}")
        return phases[-1]

    def final_checkpoint(self, learner: Learner) -> Path:
        return self.checkpoint(self.final_phase(learner).name)

    def graph_path(self, name: Graph) -> Path:
        return self.folder / f"{name}.onnx"

    def read_graph(self, name: Graph) -> bytes:
        """Read an ONNX file and check its digest, since a damaged graph could still load and move the arm."""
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


@dataclass(frozen=True)
class ConfiguredRun:
    """A run with the object and the task that it is used on, which need not be those it was trained on.

    The `with_` methods return changed copies. `runs.compatibility` checks whether the result suits the policy.
    """

    trained: Run
    task: TaskFile
    pushed: PushObject | None
    """The object to push. A run that takes any object has none until `with_object` is called."""
    pushed_folder: Path | None = None
    """That object's folder, if it has one outside the run."""
    cell_workspace: Workspace | None = None
    """Where an arm's cell lets the pusher go. It replaces the task's workspace in `scene`, but not in goal checks."""
    tip_clearance: float = TIP_CLEARANCE
    """Height of the pusher's tip above the table [m]. It decides where a pusher with a foot meets the object."""

    @classmethod
    def open(cls, name_or_folder: str | os.PathLike[str]) -> "ConfiguredRun":
        """Open a finished run, as `Run.open` does, with the task that it was trained on."""
        return Run.open(name_or_folder).configured()

    @property
    def name(self) -> str:
        return self.trained.name

    @property
    def folder(self) -> Path:
        return self.trained.folder

    @property
    def info(self) -> RunInfo:
        """The record of training. Its task is the trained one, whatever has been changed here."""
        return self.trained.info

    @property
    def settings(self) -> TaskSettings:
        return self.task.settings

    @property
    def protocol(self) -> TrialProtocol:
        return self.task.protocol

    @property
    def surroundings(self) -> Surroundings:
        return self.task.surroundings

    @cached_property
    def obj(self) -> PushObject:
        """The object to push, with the outline that the pusher meets. It raises `InputError` if none has been given."""
        return as_met_by(self.pushed or self.trained.obj, self.object_folder, self.settings.pusher, self.tip_clearance)

    @property
    def object_folder(self) -> Path:
        return self.pushed_folder or self.trained.object_folder

    @property
    def has_bare_outline(self) -> bool:
        """Whether the object was given as corners alone, so that its height and mass are not known."""
        return self.info.takes_any_object and self.pushed_folder is None

    @property
    def workspace(self) -> Workspace:
        """Where the pusher may go."""
        return self.cell_workspace or self.settings.workspace

    @cached_property
    def longest_step(self) -> float:
        """The task's `max_step` [m], or less for an object that a push at that speed could rock or roll over.

        Up to `QUASI_STATIC_SPEED`, the stability check vouches for one that is not tall. In MuJoCo, rounded bars then
        roll from 2.5 times their `toppling_speed` up.
        """
        if self.has_bare_outline:
            return self.settings.max_step
        if_tall = max(steady_speed(self.obj, self.settings.pusher), LEAST_SPEED)
        speed = min(if_tall, max(toppling_speed(self.obj), QUASI_STATIC_SPEED))
        return min(self.settings.max_step, speed * self.settings.period)

    @property
    def is_paced(self) -> bool:
        """Whether the speed or the rate is not the one that the policy was trained at. See `control.pacing`."""
        trained, settings = self.info.settings.as_trained, self.settings
        return not (math.isclose(settings.rate, trained.rate) and math.isclose(settings.max_step, trained.max_step))

    def greatest_lead(self, step: float) -> float:
        """How far a target may be from a pusher with steps of this length [m]. It bounds a blocked arm's force."""
        return step * (1 + _LEAD_SECONDS * self.settings.rate) if self.is_paced else step

    @property
    def steps_per_decision(self) -> int:
        """For how many control steps a built-in policy keeps to one move. With very short ones it would dither."""
        stroke = min(USUAL_STROKE, self.info.settings.as_trained.max_step)
        return max(1, round(stroke / self.longest_step)) if self.is_paced else 1

    @property
    def stroke(self) -> float:
        """The pusher's longest move from one of a built-in policy's decisions to the next [m]."""
        return self.steps_per_decision * self.longest_step if self.is_paced else self.settings.max_step

    @cached_property
    def scene(self) -> Scene:
        """The object, the pusher and the workspace, as a scene of one row in NumPy."""
        return Scene.of(self.obj, self.settings.pusher, self.workspace, self.settings.goal_yaw)

    def has_graph(self, name: Graph) -> bool:
        """Return whether the run has this graph. One from `imitate` counts only for the object it was learned on."""
        imitation = self.info.imitations.get(name)
        is_for_object = imitation is None or self.pushed is None or imitation.outline == outline_digest(self.pushed)
        return name in self.info.graphs and is_for_object

    def read_graph(self, name: Graph) -> bytes:
        """Return the content of one of the run's ONNX files, as `Run.read_graph` does."""
        return self.trained.read_graph(name)

    def with_object(self, given: GivenObject | None) -> "ConfiguredRun":
        """Set the object to push, or keep the present one if None. A run of one object refuses any other outline."""
        if given is None:
            obj, folder = self.pushed or self.trained.obj, self.pushed_folder
        elif isinstance(given, str | os.PathLike):
            folder = find_object(os.fspath(given))
            obj = load_object(folder)
        else:
            obj, folder = object_of_outline(given), None
        if self.info.takes_any_object:
            return replace(self, pushed=obj, pushed_folder=folder).with_settings(variety=None)
        if given is not None and not same_outline(obj, self.obj):
            raise InputError(
                f"The run {self.name} was trained on {self.obj.name} alone, and cannot push another outline "
                f"({obj.name}). Use the run `any`, or train one for that object."
            )
        return self

    def with_task(self, task_file: str | Path | None) -> "ConfiguredRun":
        """Apply a task file, if one is given. Its keys have no effect on what is built into the graphs."""
        if task_file is None:
            return self
        task = read_task(Path(task_file), self.task)
        old = self.settings
        twin = TwinFit(correction=old.twin.correction, focus=task.settings.twin.focus)
        return replace(self, task=task).with_settings(
            window=old.window, observations=old.observations, frame=old.frame, variety=old.variety, twin=twin
        )

    def with_pace(self, speed: float | None, rate: float | None) -> "ConfiguredRun":
        """Set the pusher's top speed [m/s] and the control rate [Hz], from a user's input. See `at_pace` for None."""
        paced = self.settings.with_pace(speed, rate)
        return self if paced is self.settings else self.with_settings(rate=paced.rate, max_step=paced.max_step)

    def with_goal_yaw(self, goal_yaw: GoalYaw | None) -> "ConfiguredRun":
        """Set which yaws satisfy a goal, from a user's input. None keeps the task's rule."""
        if goal_yaw is None:
            return self
        if goal_yaw not in (choices := get_args(GoalYaw.__value__)):
            raise InputError(f"Unknown goal_yaw {goal_yaw!r:.80}. Choose from: {', '.join(choices)}.")
        return self.with_settings(goal_yaw=goal_yaw)

    def with_settings(self, **changes: Any) -> "ConfiguredRun":
        """Replace fields of `settings`. They are not validated: a policy may be tested where it cannot be trained."""
        return replace(self, task=self.task.with_settings(**changes))

    def with_focus(self, focus: Focus) -> "ConfiguredRun":
        """Replace the twin's conditions that trials are drawn near. The calibration correction stays the run's own."""
        return self.with_settings(twin=TwinFit(correction=self.settings.twin.correction, focus=focus))

    def with_protocol(self, **changes: Any) -> "ConfiguredRun":
        """Replace fields of `protocol`."""
        return replace(self, task=self.task.with_protocol(**changes))

    def with_surroundings(self, **changes: Any) -> "ConfiguredRun":
        """Replace fields of `surroundings`."""
        return replace(self, task=self.task.with_surroundings(**changes))


def default_run_folder(*object_folders: Path) -> Path:
    """Return the folder that `train` writes for these objects if it is given no `--out`."""
    return Path("runs", joint_name([folder.resolve().name for folder in object_folders]))


def joint_name(names: Sequence[str]) -> str:
    """Return the name of a run of the objects with these names."""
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
