"""Evaluating runs on the standard trial."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from phys2real.commands.options import require_seed
from phys2real.commands.viewing import film, require_film
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.core.files import new_folder, output_folder
from phys2real.core.processes import start_warp_quietly
from phys2real.core.reports import REPORT_FILE
from phys2real.core.terminal import note
from phys2real.evaluation.planning import plan_evaluation, plan_suite
from phys2real.sim.devices import DeviceRequest, choose_device
from phys2real.sim.world import TrialEngine
from phys2real.viewer.live import live_page
from phys2real.viewer.serving import DEFAULT_PORT, LOOPBACK, Address

if TYPE_CHECKING:
    from phys2real.evaluation.findings import Findings
    from phys2real.evaluation.statistics import Result

ISAAC_LAB_START = "Starting Isaac Lab. The first time on a machine, it compiles its kernels for about 4 minutes."


@dataclass(frozen=True)
class Evaluated:
    """What `evaluate` measured, and the folder that holds it."""

    findings: "Findings"
    folder: Path

    @property
    def results(self) -> list["Result"]:
        """The figures of each object, run, case and method, in that order."""
        return self.findings.results

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE

    def to_json(self) -> dict[str, Any]:
        """The object that `phys2real eval --json` prints."""
        from phys2real.evaluation.reports.summary import summary_of

        return {"summary": summary_of(self.findings).text} | self.findings.to_json() | {"report": str(self.report)}


def evaluate(
    runs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    object: str | Path | Sequence[str | Path] = (),
    engine: TrialEngine = "planar",
    methods: str | Sequence[str] | None = None,
    task: str | Path | None = None,
    episodes: int | None = None,
    prior: Belief | str | Path | None = None,
    scenarios: str | Sequence[str] = (),
    seconds: float | None = None,
    sweep_prior: Sequence[float] = (),
    sweep: bool = False,
    envelope: bool = False,
    record: bool = False,
    out: str | Path | None = None,
    device: DeviceRequest = "auto",
    seed: int = 0,
    video: str | Path | None = None,
    view: bool = False,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    suite: bool = False,
    push_anyway: bool = False,
    on_result: Callable[[Evaluated], object] = lambda evaluated: None,
) -> Evaluated:
    """Run the standard trial for each run and method on the same starts, and write a report into a new folder.

    The arguments are those of `phys2real eval`. Several runs are all tried in the first one's task, paired with the
    first, and pooled where they differ only in their seed. A run that takes any object is tried on each `object`; by
    default on that of another run here, or on those that it was trained on. An object that the pusher would miss,
    hit with the wrist, wedge on or tip over is refused, unless `push_anyway` is set. `on_result` is given the result
    as soon as it is written, which with `view` is before the page has finished playing.
    """
    require_seed(seed)
    with ExitStack() as stack:
        if suite:
            fixed = {"object": object, "task": task, "prior": prior, "scenarios": scenarios}
            fixed |= {"seconds": seconds is not None, "sweep-prior": sweep_prior, "sweep": sweep}
            fixed |= {"envelope": envelope, "record": record, "video": video, "view": view}
            for option in (option for option, value in fixed.items() if value):
                raise InputError(f"The suite's tasks are fixed, and it takes no --{option}. Leave one of the two out.")
            objects = Path(stack.enter_context(TemporaryDirectory()))
            grid = plan_suite(runs, objects, methods=methods, episodes=episodes, engine=engine, seed=seed)
        else:
            grid = plan_evaluation(
                runs,
                objects=object,
                task=task,
                methods=methods,
                episodes=episodes,
                prior=prior,
                scenarios=scenarios,
                seconds=seconds,
                sweep_prior=sweep_prior,
                sweep=sweep,
                envelope=envelope,
                push_anyway=push_anyway,
                engine=engine,
                seed=seed,
            )
        if video is not None:
            require_film(Path(video), out)
        address = Address(host, port)
        if view:
            address.require_usable()
        folder = stack.enter_context(output_folder(out, "evals", grid[0].first_run.name + "-suite" * suite))
        chosen_device = choose_device(device)

        # These load torch, so they wait until all input has been checked.
        from phys2real.evaluation.reports.folder import evaluate_into
        from phys2real.viewer.live_simulation import EVALUATION_INTRODUCTION, show_evaluation

        start_warp_quietly()
        spectate = None
        if view:
            feed = stack.enter_context(live_page(address, "eval", EVALUATION_INTRODUCTION, plays_every_clip=True))
            spectate = partial(show_evaluation, feed)
        if engine == "isaaclab":
            note(ISAAC_LAB_START)
        with new_folder(folder) as scratch:
            findings = evaluate_into(scratch, grid, chosen_device, record, spectate)
        if video is not None:
            film(folder, Path(video))
        evaluated = Evaluated(findings, folder)
        on_result(evaluated)
    return evaluated
