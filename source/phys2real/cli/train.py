"""`phys2real train`."""

import errno
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TextIO

import tyro
from pydantic import ValidationError

from phys2real.cli.evaluate import ISAAC_LAB_START, measure, require_seed
from phys2real.cli.output import print_evaluation, print_json, print_table
from phys2real.cli.stopping import prompt_stop
from phys2real.errors import InputError, Phys2RealError
from phys2real.files import Record, first_problem, is_free
from phys2real.learning.plan import Budget, plan_phases
from phys2real.learning.rank import Rank
from phys2real.methods.batch import DEFAULT_METHOD, METHODS
from phys2real.methods.cases import SECONDS, choose_cases
from phys2real.objects.model import PushObject, find_object, load_object
from phys2real.quiet import start_warp_quietly
from phys2real.runs.run import PARENT_FOLDER, RUN_FILE, Phase, Run, RunInfo
from phys2real.task.settings import MAX_ROD_SPEED, TaskSettings
from phys2real.terminal import Progress, console, note

if TYPE_CHECKING:
    from phys2real.evaluation.comparison import Comparison
    from phys2real.evaluation.evaluation import Evaluation
    from phys2real.twin.record import Twin

_DEFAULT = Budget()
_NOT_PART_OF_THE_RUN = ("object", "out", "resume", "no_verify", "episodes", "verify_episodes", "device", "json")
_UNFINISHED = ".unfinished"
"""In the run folder until the command has finished, closing trials and all."""
_CANNOT_WRITE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "free some space"),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), "make it writable"),
}
_PHASE_OF_OPTION = {
    "--teacher-iterations": "teacher",
    "--noise-iterations": "teacher-noise",
    "--finetune-iterations": "teacher-finetune",
}


def _option(help: str, name: str | None = None, metavar: str | None = None) -> Any:
    """An option that stays None if left out, so that --resume and --from can tell which ones were given."""
    return tyro.conf.arg(help=help, help_behavior_hint="", name=name, metavar=metavar)


@dataclass(frozen=True)
class Train:
    """Train the teacher, the students and the baseline, then evaluate them and write a report."""

    object: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT")]
    """An object folder, or a built-in object: tblock or hammer."""
    out: Annotated[Path | None, _option("A new folder for the run. (default: runs/OBJECT)")] = None
    engine: Annotated[
        Literal["auto", "planar", "isaaclab"] | None,
        _option("auto is planar on a CPU; with CUDA it then fine-tunes in Isaac Lab. (default: auto)"),
    ] = None
    resume: bool = False
    """Carry on with the run in --out and its stored settings. Repeating a command that was cut short needs no flag."""
    no_verify: bool = False
    """Skip the closing check on the Franka in Isaac Lab."""
    parent: Annotated[
        str | None, _option("Fine-tune this run's weights into a new run.", name="from", metavar="RUN")
    ] = None
    rate: Annotated[float | None, _option(f"Control rate [Hz]. (default: {TaskSettings().rate})")] = None
    max_step: Annotated[
        float | None, _option("Longest move of the rod in a period [m]. (default: as far as 10 cm/s goes, up to 0.04)")
    ] = None
    window: Annotated[
        int | None, _option(f"Steps of history that the students see. (default: {TaskSettings().window})")
    ] = None
    teacher_iterations: Annotated[int | None, _option(f"Of phase 1. (default: {_DEFAULT.teacher_iterations})")] = None
    noise_iterations: Annotated[int | None, _option(f"Of phase 1.5. (default: {_DEFAULT.noise_iterations})")] = None
    finetune_iterations: Annotated[
        int | None, _option(f"After pre-training or --from. (default: {_DEFAULT.finetune_iterations})")
    ] = None
    student_iterations: Annotated[int | None, _option(f"Of phase 2. (default: {_DEFAULT.student_iterations})")] = None
    num_envs: Annotated[
        int | None, _option("Environments for each rank. (default: chosen for the device and the phase)")
    ] = None
    episodes: int = 256
    """Closing trials on the planar engine, for each case and method."""
    verify_episodes: int = 16
    """Closing trials in Isaac Lab, for each case."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train."""
    seed: Annotated[int | None, _option("Decides the weights and the episodes. (default: 0)")] = None
    json: bool = False
    """Print one JSON object in place of the tables."""
    twin: Annotated[
        Path | None, _option("Train around what `fit` measured. With --from, the runs are compared.", metavar="FILE")
    ] = None

    def run(self, stdout: TextIO) -> None:
        rank = Rank.of_this_process()
        if not rank.leads:
            with prompt_stop(f"Rank {rank.number} stopped."):
                return self._follow(rank)

        object_folder = find_object(self.object)
        obj = load_object(object_folder)
        out = self.out or Path("runs", object_folder.resolve().name)
        require_seed(self.seed or 0)
        if not (1 <= self.episodes <= 10_000 and 1 <= self.verify_episodes <= 10_000):
            raise InputError("--episodes and --verify-episodes must be from 1 to 10,000.")
        try:
            with prompt_stop(f"Stopped. {out} keeps its checkpoints: the same command carries on."):
                evaluations, comparison = self._lead(rank, out, object_folder, obj)
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
            raise Phys2RealError(
                f"Cannot write {error.filename or out} ({error.strerror}). The run keeps its last checkpoint: "
                f"{_CANNOT_WRITE[error.errno]}, and the same command carries on."
            ) from None

        from phys2real.pages import REPORT_FILE
        from phys2real.reports.evaluation import extras_to_json

        if self.json:
            verification = None if self.no_verify else evaluations[1].to_json()
            summary = {"run": str(out), "report": str(out / REPORT_FILE), "verification": verification}
            print_json(stdout, {**summary, **evaluations[0].to_json(), **extras_to_json((), None, comparison)})
        else:
            for evaluation in evaluations:
                print_evaluation(stdout, evaluation)
            if comparison:
                _print_comparison(stdout, comparison)
            print(f"Run: {out}\nReport: {out / REPORT_FILE}", file=stdout)

    def _follow(self, rank: Rank) -> None:
        """Train as one of torchrun's other ranks, which say nothing and leave the run folder alone."""
        from phys2real.engines.opening import choose_device
        from phys2real.learning import pipeline, process_group

        device = choose_device(self.device, rank.on_this_machine)
        start_warp_quietly()
        with process_group.following(device) as run:
            pipeline.train_phases(run, device, lambda *state: None)

    def _lead(
        self, rank: Rank, out: Path, object_folder: Path, obj: PushObject
    ) -> tuple[list["Evaluation"], "Comparison | None"]:
        from phys2real.twin.record import TWIN_FILE, read_twin

        twin = None if self.twin is None else read_twin(self.twin, obj)
        run = self._run_to_resume(out, obj)
        if run and twin and twin != read_twin(out / TWIN_FILE, obj):
            raise InputError(f"{out} was started with another twin than {self.twin} is now. Choose another --out.")

        from phys2real.engines.opening import choose_device
        from phys2real.learning import pipeline
        from phys2real.objects.usd_reading import require_usd
        from phys2real.reports.evaluation import write_report

        device = choose_device(self.device, rank.on_this_machine)
        parent = None if run or self.parent is None else self._open_parent(self.parent, obj)
        info = run.info if run else self._plan(obj, parent, twin, device, pipeline.installed_versions())
        trains_in_isaac_lab = any(phase.engine == "isaaclab" for phase in info.phases)
        if trains_in_isaac_lab or not self.no_verify:
            require_usd(run.object_folder if run else object_folder)
        verb = "Carrying on with" if run else "Training"
        run = run or pipeline.create_run(out, object_folder, info, parent, twin)
        start_warp_quietly()

        with pipeline.sole_writer(run):
            (out / _UNFINISHED).touch()
            where = device if rank.total == 1 else f"{rank.total} ranks ({device.partition(':')[0]})"
            note(f"{verb} {obj.name} on {where}, into {out}. If it is stopped or killed, the same command carries on.")
            if trains_in_isaac_lab:
                note(ISAAC_LAB_START)
            with Progress() as progress:
                run = pipeline.train(run, device, lambda *state: _show(progress, *state))
            evaluations = [self._evaluate(run, "planar", device)]
            comparison = self._compare(run, device)
            write_report(out, evaluations, comparison=comparison)  # now, so that it is there even if Isaac Lab fails
            if not self.no_verify:
                evaluations.append(self._evaluate(run, "isaaclab", device))
                write_report(out, evaluations, comparison=comparison)
            (out / _UNFINISHED).unlink()
        return evaluations, comparison

    def _plan(
        self, obj: PushObject, parent: Run | None, twin: "Twin | None", device: str, versions: dict[str, str]
    ) -> RunInfo:
        settings, budget, options = self._settings(parent), self._given(Budget, {}), self._options()
        if twin is not None:
            for cut in twin.cuts(settings, obj):
                note(cut)
            settings = twin.settings(settings, obj)
        phases = plan_phases(self.engine or "auto", device != "cpu", budget, settings, inherits=parent is not None)
        for option, phase_name in _PHASE_OF_OPTION.items():
            if option in options and all(phase.name != phase_name for phase in phases):
                note(f"{option} has no effect: this run has no phase {phase_name}.")
        return RunInfo(
            object=obj.name, seed=self.seed or 0, settings=settings, phases=phases, options=options, versions=versions
        )

    def _options(self) -> dict[str, str]:
        """The options that were given and that decide what is trained. A parent and a twin are kept by name."""
        given = {
            field.name: getattr(self, field.name) for field in fields(self) if field.name not in _NOT_PART_OF_THE_RUN
        }
        given["from"] = (parent := given.pop("parent")) and Path(parent).resolve().name
        given["twin"] = self.twin and self.twin.name
        return {f"--{name.replace('_', '-')}": str(value) for name, value in given.items() if value is not None}

    def _given[R: Record](self, kind: type[R], base: dict[str, Any]) -> R:
        """`kind`, from `base` overridden by the options of the same names."""
        given = {name: value for name in kind.model_fields if (value := getattr(self, name, None)) is not None}
        try:
            return kind.model_validate(base | given)
        except ValidationError as error:
            problem = first_problem(error)
            raise InputError(
                f"--{problem.replace('_', '-')}." if error.errors()[0]["loc"] else f"{problem.capitalize()}."
            ) from None

    def _settings(self, parent: Run | None) -> TaskSettings:
        base = (parent.settings if parent else TaskSettings()).model_dump()
        if self.rate is not None and self.rate > 0:
            base["max_step"] = min(base["max_step"], MAX_ROD_SPEED / self.rate)
        return self._given(TaskSettings, base)

    def _run_to_resume(self, out: Path, obj: PushObject) -> Run | None:
        if is_free(out):
            return None  # also with --resume: the first attempt may have been killed before it wrote anything
        if not (out / RUN_FILE).exists():
            raise InputError(f"{out} already exists and is not a run. Choose another --out.")
        run = Run.open(out, finished=False)
        stored = {"--seed": str(run.info.seed), "--engine": "auto"} | run.info.options
        if not self.resume and run.info.graphs and not (out / _UNFINISHED).exists():
            raise InputError(f"{out} already holds a finished run. Add --resume to keep it, or choose another --out.")
        if not self.resume and stored != {"--seed": "0", "--engine": "auto"} | self._options():
            raise InputError(
                f"{out} holds an unfinished run of `{run.info.command}`. "
                "Repeat that, add --resume, or choose another --out."
            )
        if run.obj != obj:
            raise InputError(
                f"{out} was started on another object, or another import of this one. Choose another --out."
            )
        for option, value in self._options().items():
            if stored.get(option) != value:
                given = " ".join(f"{name} {kept}" for name, kept in stored.items())
                raise InputError(
                    f"{out} was not started with {option} {value}, but with {given}. "
                    "Leave the option out, or choose another --out."
                )
        return run

    @staticmethod
    def _open_parent(name: str, obj: PushObject) -> Run:
        parent = Run.open(name)
        if parent.obj.outline != obj.outline:
            raise InputError(f"{name} was trained on another outline, {parent.obj.name}. Leave --from out.")
        return parent

    def _compare(self, run: Run, device: str) -> "Comparison | None":
        from phys2real.evaluation.comparison import compare

        if not (run.folder / PARENT_FOLDER).is_dir():
            return None
        with Progress() as progress:
            old, show = Run.open(run.folder / PARENT_FOLDER), partial(progress.show, "old against new")
            return compare(old, run, self.episodes, device, show)

    def _evaluate(self, run: Run, engine: Literal["planar", "isaaclab"], device: str) -> "Evaluation":
        from phys2real.evaluation.evaluation import Evaluation

        evaluation = Evaluation(run, engine, choose_cases(run.obj), SECONDS, run.info.seed)
        if engine == "planar":
            measure(evaluation, METHODS, self.episodes, device)
        else:
            measure(evaluation, [DEFAULT_METHOD], self.verify_episodes, device)
        return evaluation


def _print_comparison(stdout: TextIO, comparison: "Comparison") -> None:
    out = console(stdout)
    out.print("Against the run that it came from", style="bold")
    print_table(out, comparison.columns, comparison.table())
    out.print(comparison.legend, style="dim")
    out.print(comparison.note, end="\n\n" if comparison.note else "\n")


def _show(progress: Progress, phase: Phase, done: int, success: float | None) -> None:
    status = "" if success is None else f"success {success:4.0%}"
    progress.show(f"{phase.name} ({phase.engine})", done, phase.iterations, status)
