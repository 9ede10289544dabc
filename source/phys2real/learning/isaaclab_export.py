"""`phys2real export`: turning log folders of `isaaclab train` into a run, which `eval` and `deploy` take.

Up to three folders make one run, if their tasks agree: the teacher's, the adaptation ensemble's and the baseline's.
`isaaclab_logs` reads each folder, and says which policies can be exported. The run has no critic, so
`train --from RUN` starts a new one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from phys2real.control.registry import methods_of
from phys2real.core.errors import InputError
from phys2real.core.files import first_problem, new_folder, require_free
from phys2real.geometry.arrays import Point
from phys2real.learning import pipeline
from phys2real.learning.checkpoint import write_checkpoint
from phys2real.learning.isaaclab_logs import (
    IsaacLabLog,
    LoggedWeights,
    actor_terms,
    group_terms,
    object_folders_of,
    read_weights,
    task_of,
)
from phys2real.learning.onnx_export import check_observations
from phys2real.learning.training_options import folder_names
from phys2real.objects.model import PushObject, load_object
from phys2real.objects.shapes import generate_shape
from phys2real.runs.info import Learner, Phase, RunInfo
from phys2real.runs.run import Run, joint_name
from phys2real.sim.environment import PushTask
from phys2real.task.file import TaskFile
from phys2real.task.settings import TaskSettings, Variety
from phys2real.task.terms import Term
from phys2real.task.transitions import transition

_BUILT_INTO_GRAPHS = ("frame", "rate", "max_step", "pusher", "workspace", "observations", "correction")
"""The keys of the task in which the log folders of one run must agree."""


@dataclass(frozen=True)
class Exported:
    """The result of `export`. It is path-like, so it can be passed to anything that takes a run's folder."""

    folder: Path
    methods: list[str]
    """The built-in methods that its checkpoints allow."""
    checkpoints: list[Path]
    """The files that its weights came from."""
    warnings: list[str]

    def __fspath__(self) -> str:
        return str(self.folder)

    def to_json(self) -> dict[str, Any]:
        """The object that `phys2real export --json` prints."""
        checkpoints = [str(path) for path in self.checkpoints]
        return {"run": str(self.folder), "methods": self.methods, "checkpoints": checkpoints, "warnings": self.warnings}


@dataclass(frozen=True)
class _Source:
    """What one log folder holds."""

    log: IsaacLabLog
    object_folders: list[Path]
    """The objects that were trained on. The list is empty for generated shapes."""
    task: TaskFile
    weights: LoggedWeights
    learners: list[Learner]
    rewards_left_out: list[str]


def export_logs(paths: Sequence[Path], out: Path, moved_object: str | None = None) -> Exported:
    """Make a run from the logs of `isaaclab train`. Logs of many objects make a run that can push any.

    Args:
        paths: Log folders, or a checkpoint in each. A teacher's log gives the policy, the students' log gives that
            policy and the adaptation ensemble, and the baseline's log gives `dr`.
        out: A new folder for the run.
        moved_object: The object's folder, if it has moved since training.
    """
    require_free(out)
    sources = [_read(IsaacLabLog.open(path), moved_object) for path in paths]
    by_learner = _by_learner(sources)
    main = by_learner.get("students", sources[0])  # the students' task has their window
    objects = [load_object(folder) for folder in main.object_folders]
    has_one_object = len(objects) == 1
    info = RunInfo(
        object=joint_name([obj.name for obj in objects]),
        objects=None if has_one_object else folder_names(objects),
        seed=max(main.log.env.get("seed") or 0, 0),
        task=main.task.with_settings(variety=None if has_one_object else _variety(main.task.settings)),
        phases=tuple(_phase(learner, source) for learner, source in by_learner.items()),
        options={},
        exported_from=tuple(source.log.path.resolve().name for source in sources),
        versions=pipeline.installed_versions(),
    )
    with new_folder(out) as folder:
        run = Run(folder, info, objects[0] if has_one_object else None)
        run.copy_objects_from(main.object_folders)
        for learner, source in by_learner.items():
            write_checkpoint(run.checkpoint(learner), source.weights.checkpoint(with_students=learner == "students"))
        run = replace(pipeline.finish(run), folder=out)

    warnings = []
    if main.rewards_left_out:
        names = ", ".join(main.rewards_left_out)
        warnings.append(f"The run does not hold these rewards as they were, which matters only to --from: {names}.")
    return Exported(run.folder, methods_of(run.configured()), [source.log.checkpoint for source in sources], warnings)


def _read(log: IsaacLabLog, given_object: str | Path | None) -> _Source:
    try:
        object_folders = object_folders_of(log, given_object)
        example = load_object(object_folders[0]) if object_folders else generate_shape(0, 0)
        terms, com_term = actor_terms(log)
        is_teacher = com_term is not None
        task, rewards_left_out = task_of(log, terms)
        settings = task.settings
        features = check_observations(terms, example, settings, has_com_input=is_teacher)
        features += 0 if com_term is None else _feature_count(com_term, example, settings)
        weights = read_weights(log)
        learners = _learners(log, weights, is_teacher)
    except ValidationError as error:
        raise InputError(f"The settings in {log.path} are not usable ({first_problem(error)}). Restore them.") from None
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The configs and the checkpoint in {log.path} do not fit together ({type(error).__name__}: "
            f"{error!s:.200}). Restore the folder as `isaaclab train` wrote it."
        ) from None
    if features != weights.features:
        raise InputError(
            f"The actor in {log.checkpoint} takes {weights.features} features, and its terms now give {features}. "
            "Put the terms back as they were in training."
        )
    return _Source(log, object_folders, task, weights, learners, rewards_left_out)


def _feature_count(term: Term, obj: PushObject, settings: TaskSettings) -> int:
    task = PushTask(obj, settings.model_copy(update={"variety": None}), 1, "cpu")
    return term(task.scene, task.state(task.conditions.start, task.conditions.rod_start)).shape[1]


def _variety(settings: TaskSettings) -> Variety:
    """What differed between Isaac Lab's environments: the objects, and not the pusher."""
    radius = settings.pusher.radius
    return Variety(size=(settings.variety or Variety()).size, pusher_radius=(radius, radius))


def _learners(log: IsaacLabLog, weights: LoggedWeights, is_teacher: bool) -> list[Learner]:
    if weights.ensemble is None:
        return ["teacher" if is_teacher else "dr"]
    seen = [(term.function, term.weight, term.clip) for term in group_terms(log, "transition")]
    if not is_teacher or seen != [(transition, None, None)]:
        raise InputError(f"The students of {log.path} saw other terms than the built-in `transition` and `com`.")
    return ["teacher", "students"]


def _by_learner(sources: Sequence[_Source]) -> dict[Learner, _Source]:
    """The source of each learner. The students' log holds their teacher too, whose own log may also be given."""
    first = sources[0]
    by_learner: dict[Learner, _Source] = {}
    for source in sources:
        keys, first_keys = source.task.model_dump(), first.task.model_dump()
        differing = [name for name in _BUILT_INTO_GRAPHS if keys[name] != first_keys[name]]
        if _outlines(source) != _outlines(first):
            differing.append("object")
        if differing:
            raise InputError(
                f"{first.log.path} and {source.log.path} differ in their {differing[0]}. Export each alone."
            )
        for learner in source.learners:
            earlier = by_learner.setdefault(learner, source)
            is_same_teacher = learner == "teacher" and _have_one_actor(earlier.weights, source.weights)
            if earlier is not source and not is_same_teacher:
                raise InputError(f"{earlier.log.path} and {source.log.path} each hold another {learner}. Give one.")
    return by_learner


def _outlines(source: _Source) -> set[tuple[Point, ...]]:
    return {load_object(folder).outline for folder in source.object_folders}


def _have_one_actor(one: LoggedWeights, other: LoggedWeights) -> bool:
    layers = [name for name in one.actor if name.startswith("mlp.")]
    return one.network == other.network and all(torch.equal(one.actor[name], other.actor[name]) for name in layers)


def _phase(learner: Learner, source: _Source) -> Phase:
    com_noise = source.weights.com_noise or source.log.env["com_noise"]
    return Phase(
        name=learner,
        learner=learner,
        engine="isaaclab",
        iterations=source.weights.iterations,
        num_envs=source.log.env["scene"]["num_envs"],
        network=source.weights.network,
        com_noise=com_noise if learner == "teacher" else 0.0,
        rsl_rl={"algorithm": source.log.agent.get("algorithm")},
    )
