"""Measure the tables of docs/results.md again, and write each into its place on that page."""

import multiprocessing
import os
import pkgutil
import re
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

import tyro

from benchmarks.machine import describe_cpu
from benchmarks.tables_of_results import Rows, markdown
from phys2real.commands.main import execute
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import write_whole
from phys2real.core.terminal import note

CHECKOUT = Path(__file__).resolve().parents[2]


class ResultsTable(NamedTuple):
    """One table of docs/results.md."""

    function: str
    """The `module:function` in `benchmarks` that measures it. It takes the data's folder and a folder to work in."""
    needs: tuple[str, ...] = ()
    """The folders of real data that it reads."""
    is_timed: bool = False
    """Whether it measures speed, and so needs the machine to itself."""
    is_slow: bool = False
    """Whether it takes so long that it is measured only when `--tables` names it."""


TABLES = {
    "tidy": ResultsTable("tidy.mujoco:arranging_table", ("household",), is_slow=True),
    "tidy-by-depth": ResultsTable("tidy.real_client:tidying_by_depth_table", ("household",), is_slow=True),
    "tidy-isaaclab": ResultsTable("tidy.isaaclab:isaac_lab_table", ("household",), is_slow=True),
    "outside": ResultsTable("outside.table:arms_table"),
    "pace": ResultsTable("pace:pace_table", ("household",)),
    "suite": ResultsTable("methods:suite_table"),
    "unseen": ResultsTable("any_object.held_out:unseen_table", ("household",)),
    "obstacles": ResultsTable("obstacles:obstacles_table", ("household",)),
    "depth-trials": ResultsTable("depth.main:household_table", ("household",)),
    "toppling": ResultsTable("topple:toppling_table", ("household", "tools")),
    "com-error": ResultsTable("com_error:com_error_table"),
    "com-error-isaaclab": ResultsTable("com_error:com_error_in_isaac_lab_table"),
    "edges": ResultsTable("obstacles:edges_table", ("household",)),
    "real-client": ResultsTable("real_client:real_client_table", ("household",)),
    "paper": ResultsTable("methods:paper_table"),
    "foot": ResultsTable("tidy.foot:foot_table", ("household", "faults")),
    "depth-real": ResultsTable("depth.main:real_frames_table", ("depth",)),
    "real-pushes": ResultsTable("real_pushes:real_pushes_table", ("pushes",)),
    "pusht": ResultsTable("outside.pusht:pusht_table"),
    "tracking": ResultsTable("tidy.tracking:tracking_table", ("household",), is_timed=True),
    "planning": ResultsTable("tidy.mujoco:planning_table", ("household",), is_timed=True),
    "speed": ResultsTable("training:speed_table", is_timed=True),
}
"""Each table by its name on the page. The slowest come first, so that all cores finish at about the same time."""


def with_table(page: str, name: str, rows: Rows) -> str:
    """Replace what stands between the comments `<!-- NAME -->` and `<!-- /NAME -->` of a Markdown page.

    Args:
        page: The page's text.
        name: The table's name.
        rows: The table's new cells.
    """
    place = re.search(rf"<!-- {name} -->\n(.*?)<!-- /{name} -->", page, re.S)
    if place is None:
        raise InputError(f"The page has no place for the table {name}. Add <!-- {name} --> and <!-- /{name} -->.")
    return f"{page[: place.start(1)]}{markdown(rows)}\n{page[place.end(1) :]}"


def _measure(name: str, data: Path, work: Path) -> tuple[Rows, float]:
    """A table's cells, and the seconds that measuring them took."""
    began = time.perf_counter()
    rows = pkgutil.resolve_name(f"benchmarks.{TABLES[name].function}")(data, work)
    return rows, time.perf_counter() - began


@dataclass(frozen=True)
class BenchmarkResults:
    """Measure the tables of docs/results.md again. Each is written as soon as it is done, so Ctrl-C keeps those."""

    tables: tuple[str, ...] = tuple(name for name, table in TABLES.items() if not table.is_slow)
    """The tables to measure. The default leaves out tidy, tidy-by-depth and tidy-isaaclab."""
    data: Path = Path(os.environ.get("PHYS2REAL_DATA", CHECKOUT.parent / "shared/data"))
    """The real data sets; see docs/development.md."""
    page: Path = CHECKOUT / "docs/results.md"
    """The page to write the tables into."""
    work: Path | None = None
    """A folder that keeps the imported objects for the next time. The default is a temporary one."""

    def run(self, stdout: TextIO) -> None:
        self._check()
        print(describe_cpu(), file=stdout, flush=True)
        names = [name for name in TABLES if name in self.tables]
        with tempfile.TemporaryDirectory() as scratch:
            work = (self.work or Path(scratch)).resolve()
            work.mkdir(parents=True, exist_ok=True)
            self._write([name for name in names if not TABLES[name].is_timed], work, stdout, side_by_side=True)
            self._write([name for name in names if TABLES[name].is_timed], work, stdout, side_by_side=False)

    def _check(self) -> None:
        for name in self.tables:
            if name not in TABLES:
                raise InputError(f"There is no table {name!r}. Choose from: {', '.join(TABLES)}.")
            with_table(self.page.read_text(), name, [[]])
            for folder in TABLES[name].needs:
                if not (self.data / folder).is_dir():
                    raise InputError(f"The table {name} needs {self.data / folder}. Give --data, or choose --tables.")

    def _write(self, names: list[str], work: Path, stdout: TextIO, side_by_side: bool) -> None:
        """Measure each table in a new process: one on each core, or one at a time with all cores."""
        cores = len(os.sched_getaffinity(0))
        workers = cores if side_by_side else 1
        os.environ["OMP_NUM_THREADS"] = str(cores // workers)
        context = multiprocessing.get_context("spawn")
        failed = []
        with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
            jobs = {pool.submit(_measure, name, self.data.resolve(), work): name for name in names}
            try:
                for job in as_completed(jobs):
                    name = jobs[job]
                    if error := job.exception():
                        note(f"The table {name} failed:\n{''.join(traceback.format_exception(error))}")
                        failed.append(name)
                        continue
                    rows, seconds = job.result()
                    write_whole(self.page, with_table(self.page.read_text(), name, rows).encode())
                    print(f"\n{name}, in {seconds / 60:.1f} minutes\n{markdown(rows)}", file=stdout, flush=True)
            except KeyboardInterrupt:
                for worker in multiprocessing.active_children():
                    worker.terminate()
                raise
        if failed:
            raise Phys2RealError(f"These tables are unchanged: {', '.join(failed)}. Fix them, and give --tables.")


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(BenchmarkResults, args=arguments, prog=program))
