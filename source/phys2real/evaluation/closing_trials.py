"""The closing trials: the short evaluation with which `phys2real train` ends, and which it writes into the run."""

from collections.abc import Sequence
from pathlib import Path

from phys2real.control.registry import BUILT_IN_METHODS, default_method, methods_of
from phys2real.core.errors import InputError
from phys2real.core.terminal import note
from phys2real.evaluation.comparison import comparison_grid
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.grid import Experiment, run_grid
from phys2real.evaluation.options import ISAAC_LAB_START
from phys2real.evaluation.reports.folder import write_report
from phys2real.objects.model import built_in_objects
from phys2real.runs.info import Engine
from phys2real.runs.run import ConfiguredRun, Run

_START_YAWS = 8
"""The standard trials start at this many yaws in turn."""


def closing_runs(run: Run, object_folders: Sequence[Path]) -> list[ConfiguredRun]:
    """The run with each object of its closing trials. A task in which they cannot be held is refused.

    A run of generated shapes has no `object_folders`, and is tried on those built-in objects that the task suits.
    """
    placed = []
    refusals = []
    for folder in object_folders or built_in_objects().values():
        each = run.configured().with_object(folder)
        try:
            Experiment({each.name: each}, BUILT_IN_METHODS, _START_YAWS, seed=run.info.seed).require_routes()
        except InputError as error:
            refusals.append(f"The closing trials cannot be held with {each.obj.name}. {error}")
        else:
            placed.append(each)
    if refusals and (object_folders or not placed):
        raise InputError(refusals[0])
    return placed


def run_closing_trials(run: Run, episodes: int | None, verify_episodes: int, device: str) -> Findings:
    """Evaluate a trained run, compare it with the parent that it keeps, and write the report into its folder.

    Args:
        run: The run.
        episodes: Trials on the planar engine for each scenario and method, or None for the default.
        verify_episodes: Trials on the Franka in Isaac Lab for each scenario. With 0, Isaac Lab is not started.
        device: The torch device on which the trials run.
    """
    episodes = episodes or run.settings.preset.closing_episodes
    placed = closing_runs(run, run.trained_folders)

    def grid(engine: Engine, methods: Sequence[str], count: int) -> list[Experiment]:
        return [Experiment({each.name: each}, methods, count, engine=engine, seed=run.info.seed) for each in placed]

    planar = grid("planar", methods_of(run.configured()), episodes)
    if (parent := run.open_parent()) is not None:
        planar += comparison_grid(parent, run.configured(), episodes)
    findings = Findings(run_grid(planar, device))
    write_report(run.folder, findings)  # now, so that it is there even if Isaac Lab fails
    # Students are at their best, and their sigma is calibrated, only on the engine that they trained on.
    with_students = ["rma", "fused"] if run.final_phase("students").engine == "isaaclab" else []
    if not verify_episodes:
        if with_students:
            note(
                "The students trained in Isaac Lab, but were tried on the planar engine. Add `eval --engine isaaclab`."
            )
        return findings

    note(ISAAC_LAB_START)
    franka = grid("isaaclab", [default_method(run.configured()), *with_students], verify_episodes)
    findings = Findings([*findings.measured, *run_grid(franka, device)])
    write_report(run.folder, findings)
    return findings
