"""The options of `train` that decide what is trained: how they make a new run, and whether they fit a stored one."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from phys2real.core.errors import InputError
from phys2real.core.files import first_problem, is_free
from phys2real.core.options import Options, option, seed_option, task_option
from phys2real.core.terminal import note
from phys2real.estimation.system_id.twin import TWIN_FILE, Twin, read_twin
from phys2real.learning.plan import is_compact, plan_phases
from phys2real.objects.model import PushObject, load_object, outline_digest
from phys2real.runs.info import Network, RunInfo
from phys2real.runs.run import RUN_FILE, TASK_FILE, Run, joint_name
from phys2real.task.file import TaskFile, changed, read_changes, read_task
from phys2real.task.settings import GENERAL_TASK, TaskSettings, Variety
from phys2real.task.training import FINISHING_ITERATIONS, GENERAL_BUDGET, SPECIALISING_BUDGET, TrainingBudget

UNFINISHED_FILE = ".unfinished"
"""This is in the run folder until `train` has finished, its final evaluation included."""
_TASK_OPTIONS = ("speed", "rate", "max_step", "window")
_PHASE_OF_OPTION = {
    "--teacher-iterations": "teacher",
    "--noise-iterations": "teacher-noise",
    "--finetune-iterations": "teacher-finetune",
}
_IMPLIED = {"--seed": "0", "--engine": "auto"}


class CellChanges(NamedTuple):
    """What a cell file changes in the task."""

    file: Path
    settings: dict[str, Any]
    """The pusher and the workspace, with the keys of a task file."""


def _iterations_option(phases: str, name: str) -> Any:
    """An option that sets the field `name` of the budget. Its help lists the default for each kind of run."""
    usual, general, specialising = (
        getattr(budget, name) for budget in (TrainingBudget(), GENERAL_BUDGET, SPECIALISING_BUDGET)
    )
    defaults = [str(usual), f"{general} for several objects or `any`"]
    if specialising != usual:
        defaults.append(f"{specialising} for one object with `--from any`")
    if name == "finetune_iterations":
        defaults.append(f"{FINISHING_ITERATIONS} without --from")
    return option(f"Iterations of {phases}. Default: {'; '.join(defaults)}.", None)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    """What is trained, and for how long. An option that was left out is None, so that a stored run can supply it."""

    engine: Literal["auto", "planar", "isaaclab"] | None = option(
        "The simulator. auto trains on the planar engine, and with CUDA then fine-tunes in Isaac Lab. Plain MuJoCo "
        "runs only trials, with `eval --engine mujoco`. Default: auto.",
        None,
    )
    speed: float | None = option(
        "The pusher's top speed when the run is used, from 0.05 to 0.5 m/s. Training itself is no faster than the "
        "default, 0.1.",
        None,
        metavar="M/S",
    )
    rate: float | None = option(
        f"Control rate [Hz]. The default iteration counts suit the default rate. Default: {TaskSettings().rate:g}.",
        None,
        metavar="HZ",
    )
    max_step: float | None = option(
        "The pusher's longest move in one control period [m]. Default: the distance at 10 cm/s, up to 0.04.",
        None,
        metavar="M",
    )
    window: int | None = option(
        f"Steps of history that the adaptation ensemble sees. Default: {TaskSettings().window}.", None
    )
    teacher_iterations: int | None = _iterations_option(
        "PPO in phase 1, for the teacher and for the domain randomisation baseline", "teacher_iterations"
    )
    noise_iterations: int | None = _iterations_option(
        "PPO in phase 1.5, where the teacher's centre of mass is noisy; the baseline gets as many", "noise_iterations"
    )
    finetune_iterations: int | None = _iterations_option(
        "fine-tuning: with --from, or in Isaac Lab with CUDA", "finetune_iterations"
    )
    student_iterations: int | None = _iterations_option(
        "phase 2, which trains the adaptation ensemble (the students)", "student_iterations"
    )
    obstacle_iterations: int | None = option(
        "Further iterations among obstacles, for `any` or with `--from any`. Default: 0; the shipped run had 700.", None
    )
    num_envs: int | None = option(
        "Parallel environments on each rank. Default: a number that suits the device and the phase.", None
    )
    seed: int | None = seed_option("Random seed for the weights and the episodes. Default: 0.", None)
    twin: Path | None = option(
        "A digital twin from `fit`, around which the domain randomisation is centred. With --from, the report compares "
        "the two runs.",
        None,
        metavar="FILE",
    )
    parent: Path | None = option("Fine-tune this run's weights into a new run.", None, metavar="RUN", flag="from")
    task: Path | None = task_option(
        "the pusher, the workspace, the domain randomisation, the rewards, the goals and more"
    )

    def options(self, cell: CellChanges | None = None) -> dict[str, str]:
        """The options that were given, as the command spells them. Files and the parent are kept by name."""
        options = {}
        for name, value in self._given(*(field.name for field in fields(TrainingOptions))).items():
            if name == "parent":
                options["--from"] = value.resolve().name
            else:
                options[f"--{name.replace('_', '-')}"] = value.name if isinstance(value, Path) else str(value)
        return options if cell is None else options | {"--cell": cell.file.name}

    def plan(
        self,
        objects: Sequence[PushObject],
        parent: Run | None,
        twin: Twin | None,
        on_cuda: bool,
        versions: dict[str, str],
        cell: CellChanges | None = None,
    ) -> RunInfo:
        """The description of a new run: its task and its phases.

        Args:
            objects: The objects to train on. With none, the run trains on generated shapes.
            parent: The run that the option `parent` names.
            twin: The twin that the option `twin` names.
            on_cuda: Whether training runs on CUDA.
            versions: The installed version of each library, to store with the run.
            cell: The pusher and the workspace of a cell file.
        """
        has_one_object = len(objects) == 1
        task = self._task(_default_task(parent, has_one_object), cell)
        settings = task.settings
        if not has_one_object and not settings.preset.takes_many_objects:
            raise InputError(f"Several objects need the contact frame. Take `frame` out of {self.task}.")
        if has_one_object and settings.variety is not None:
            raise InputError(f"[variety] is for a run of several objects, or of `any`. Take it out of {self.task}.")
        if twin is not None:
            settings = self._in_twin(twin, settings, objects[0], cell)
        if parent is not None and _inputs(settings) != _inputs(parent.settings):
            raise InputError(
                f"{self.task} lists other observations than {self.parent} was trained with, so its weights do not "
                "fit. Leave --from out, or the observations."
            )
        budget = self._budget(_default_budget(parent, has_one_object))
        if budget.obstacle_iterations and not settings.preset.obstacle_observations:
            raise InputError("--obstacle-iterations needs a policy like that of `any`. Train `any`, or add --from any.")

        learners = parent.info.learners if parent else []
        inherits = {learner: _unclipped(parent.final_phase(learner).network) for learner in learners if parent}
        is_planar_on_cpu = not on_cuda and self.engine != "isaaclab"
        may_shorten = settings.preset.may_use_short_rollouts and parent is None
        has_short_rollouts = is_planar_on_cpu and may_shorten and is_compact(objects[0], settings)
        phases = plan_phases(self.engine or "auto", on_cuda, budget, settings, inherits, has_short_rollouts)
        _require_room(min(phase.num_envs for phase in phases), objects)
        # In Isaac Lab, every environment has the same pusher.
        if settings.variety is not None and parent is None and self.engine == "isaaclab":
            variety = settings.variety.model_copy(update={"pusher_radius": (settings.pusher.radius,) * 2})
            settings = settings.model_copy(update={"variety": variety})
        options = self.options(cell)
        names = [phase.name for phase in phases]
        for flag, name in _PHASE_OF_OPTION.items():
            is_used = name in names or (flag != "--finetune-iterations" and "dr" in names)
            if flag in options and not is_used:
                note(f"{flag} has no effect: this run has no phase {name}.")
        return RunInfo(
            object=joint_name([obj.name for obj in objects]),
            objects=None if has_one_object else folder_names(objects),
            outline=outline_digest(objects[0]) if has_one_object else None,
            seed=self.seed or 0,
            task=task.model_copy(update={"settings": settings}),
            phases=phases,
            options=options,
            versions=versions,
        )

    def stored_run(
        self, out: Path, objects: Sequence[PushObject], resume: bool, cell: CellChanges | None = None
    ) -> Run | None:
        """The stored run to continue, or None if the folder is free. Any other content of the folder is refused.

        Args:
            out: The run folder.
            objects: The objects to train on, which must be the stored run's.
            resume: Whether options that were left out take their stored values. If not, the run must be unfinished,
                and have been started with exactly these options.
            cell: The pusher and the workspace of a cell file.
        """
        if is_free(out):
            return None  # also with `resume`: the first attempt may have been killed before it wrote anything
        if not (out / RUN_FILE).exists():
            raise InputError(f"{out} already exists and is not a run. Choose another --out.")
        run = Run.open(out, finished=False)
        stored = _IMPLIED | {"--seed": str(run.info.seed)} | run.info.options
        if self.num_envs is not None and self.resizes(run):
            self._budget(TrainingBudget())
            _require_room(self.num_envs, objects)
            stored["--num-envs"] = str(self.num_envs)
        if not resume and run.info.graphs and not (out / UNFINISHED_FILE).exists():
            raise InputError(f"{out} already holds a finished run. Add --resume to keep it, or choose another --out.")
        if not resume and stored != _IMPLIED | self.options(cell):
            raise InputError(
                f"{out} holds an unfinished run of `{run.info.command}`. "
                "Repeat that, add --resume, or choose another --out."
            )
        if [load_object(folder) for folder in run.trained_folders] != list(objects):
            raise InputError(
                f"{out} was started on another object, or another import of this one. Choose another --out."
            )
        for flag, value in self.options(cell).items():
            if stored.get(flag) != value:
                given = " ".join(f"{name} {kept}" for name, kept in stored.items())
                raise InputError(
                    f"{out} was not started with {flag} {value}, but with {given}. "
                    "Leave the option out, or choose another --out."
                )
        self._require_same_files(run, cell)
        return run

    def resizes(self, run: Run) -> bool:
        """Whether a stored run that has phases left is to go on with another number of environments."""
        is_other = self.num_envs is not None and run.info.options.get("--num-envs") != str(self.num_envs)
        return is_other and not run.info.graphs

    def _budget(self, usual: TrainingBudget) -> TrainingBudget:
        """`usual`, changed by the options. One that is out of range is refused."""
        try:
            return TrainingBudget.model_validate(usual.model_dump() | self._given(*TrainingBudget.model_fields))
        except ValidationError as error:
            raise _option_error(error) from None

    def _require_same_files(self, run: Run, cell: CellChanges | None) -> None:
        edited = None
        if self.twin and read_twin(self.twin, run.obj) != read_twin(run.folder / TWIN_FILE, run.obj):
            edited = f"twin than {self.twin}"
        if self.task and read_changes(self.task) != read_changes(run.folder / TASK_FILE):
            edited = f"task than {self.task}"
        if cell and changed(run.info.task, cell.settings) != run.info.task:
            edited = f"pusher or workspace than {cell.file}"
        if edited:
            raise InputError(f"{run.folder} was started with another {edited} is now. Choose another --out.")

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _task(self, base: TaskFile, cell: CellChanges | None) -> TaskFile:
        """`base`, changed by the task file, and over that by the cell file and the options."""
        overrides = (cell.settings if cell else {}) | self._given(*_TASK_OPTIONS)
        if self.task is not None:
            if cell is not None:
                for section in cell.settings.keys() & read_changes(self.task).keys():
                    note(f"The [{section}] in {self.task} has no effect: it is taken from {cell.file}.")
            task = read_task(self.task, base, overrides)
            if task.protocol.objects:
                note(
                    f"Training uses the settings in {self.task}, and pushes one object at a time. A run does not "
                    "store the file's [[objects]], so give the same --task to `eval` or `deploy` to arrange them."
                )
            return task.with_protocol(objects=())
        try:
            return changed(base, overrides)
        except ValidationError as error:
            raise _option_error(error) from None

    def _in_twin(self, twin: Twin, settings: TaskSettings, obj: PushObject, cell: CellChanges | None) -> TaskSettings:
        for cut in twin.cuts(settings, obj):
            note(cut)
        fitted = twin.settings(settings, obj)
        if fitted.pusher.radius == settings.pusher.radius:
            return fitted
        in_task_file = self.task is not None and "radius" in read_changes(self.task).get("pusher", {})
        if cell is not None or in_task_file:
            source = self.task if cell is None else cell.file
            raise InputError(
                f"{self.twin} was fitted with a pusher of radius {fitted.pusher.radius:g} m, and {source} "
                f"has {settings.pusher.radius:g} m. Fit a twin with this rod, or give that radius."
            )
        note(f"Training with the twin's rod, of radius {fitted.pusher.radius:g} m.")
        return fitted


def _require_room(num_envs: int, objects: Sequence[PushObject]) -> None:
    if num_envs < len(objects):
        raise InputError(f"{num_envs} environments cannot hold {len(objects)} objects. Raise --num-envs.")


def _default_task(parent: Run | None, has_one_object: bool) -> TaskFile:
    """The task before any file or option changes it. With one object, the pusher and workspace do not vary."""
    if parent is None:
        return TaskFile() if has_one_object else TaskFile(settings=GENERAL_TASK)
    return parent.info.task.with_settings(variety=None if has_one_object else parent.settings.variety or Variety())


def _default_budget(parent: Run | None, has_one_object: bool) -> TrainingBudget:
    usual = TrainingBudget() if has_one_object else GENERAL_BUDGET
    if parent is None:
        return usual.model_copy(update={"finetune_iterations": FINISHING_ITERATIONS})
    return SPECIALISING_BUDGET if has_one_object and parent.info.takes_any_object else usual


def _inputs(settings: TaskSettings) -> tuple[Any, ...]:
    """What decides the meaning of a network's inputs."""
    return settings.frame, settings.observations


def folder_names(objects: Sequence[PushObject]) -> tuple[str, ...]:
    """The objects' names, made safe as folders' names, and numbered where two are the same."""
    names = [re.sub(r"\W", "_", obj.name)[:100] or "_" for obj in objects]
    counts = Counter(map(str.lower, names))
    return tuple(name if counts[name.lower()] == 1 else f"{name}-{number}" for number, name in enumerate(names, 1))


def _unclipped(network: Network) -> Network:
    """Drop the action bound of an exported policy. Our training limits only the length of the pusher's move."""
    return network.model_copy(update={"clip_actions": None})


def _option_error(error: ValidationError) -> InputError:
    problem = first_problem(error)
    field, _, complaint = problem.partition(": ")
    if field in (*_TASK_OPTIONS, *TrainingBudget.model_fields):
        return InputError(f"--{field.replace('_', '-')}: {complaint}.")
    return InputError(f"{problem[:1].upper()}{problem[1:]}.")
