"""The methods side by side: the runs of one object on the paper's scenarios, and the run `any` on the suite."""

import tempfile
from pathlib import Path

import phys2real
from benchmarks.tables_of_results import SEED, Rows, rate
from phys2real.evaluation.reports.listings import percent_change
from phys2real.evaluation.statistics import SIGNIFICANCE, sign_test

PAPER_METHODS = ("privileged", "dr", "vlm", "rma", "fused", "filter")
SUITE_METHODS = ("dr", "privileged", "fused", "filter", "mpc", "diffusion")


def paper_table(data: Path, work: Path) -> Rows:
    """The runs `tblock` and `hammer` on the standard trial: 500 planar trials a scenario, and 64 in Isaac Lab."""
    rows = [["Scenario", "Method", "Planar engine", "Time", "Relative to `dr`", "Franka in Isaac Lab"]]
    for run in ("tblock", "hammer"):
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            planar = phys2real.evaluate(run, methods=PAPER_METHODS, episodes=500, seed=SEED, out=Path(scratch, "a"))
            franka = phys2real.evaluate(
                run,
                engine="isaaclab",
                methods=("dr", "fused", "filter"),
                episodes=64,
                seed=SEED,
                out=Path(scratch, "b"),
            )
        on_franka = {
            (result["scenario"], result["method"]): rate(result["successes"], result["episodes"])
            for result in franka.to_json()["results"]
        }
        for result in planar.to_json()["results"]:
            scenario, method = result["scenario"], result["method"]
            relative = result["time_against"].get("dr")
            rows.append(
                [
                    scenario if method == PAPER_METHODS[0] else "",
                    f"`{method}`",
                    rate(result["successes"], result["episodes"]),
                    f"{result['time']:.1f} s",
                    percent_change(relative, 0) if relative else "",
                    on_franka.get((scenario, method), ""),
                ]
            )
    return rows


def suite_table(data: Path, work: Path) -> Rows:
    """The suite with 100 trials a task, after `diffusion` has learned from 100 demonstrations on the T-block."""
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        shown = phys2real.evaluate(
            "any",
            object="tblock",
            scenarios=["random"],
            methods=["privileged"],
            episodes=100,
            record=True,
            out=Path(scratch, "shown"),
        )
        run = phys2real.imitate(shown.folder, object="tblock", out=Path(scratch, "run")).folder
        suite = phys2real.evaluate(run, suite=True, methods=SUITE_METHODS, seed=SEED, out=Path(scratch, "suite"))

    cells: dict[str, dict[str, str]] = {}
    for entry in suite.to_json()["suite"]:
        result, baseline = entry["result"], entry["against"]
        if result is None:  # `diffusion` knows only the T-block
            continue
        successes, time = str(result["successes"]), f"{result['time']:.1f} s"
        if baseline:
            time = percent_change(baseline["time"], 0)
            if sign_test(baseline["gained"], baseline["lost"], SIGNIFICANCE):
                successes = f"**{successes}**"
        cells.setdefault(entry["task"], {})[entry["method"]] = f"{successes}; {time}"
    headings = ["Task", *(f"`{method}`" for method in SUITE_METHODS)]
    return [headings, *([task, *(row.get(method, "") for method in SUITE_METHODS)] for task, row in cells.items())]
