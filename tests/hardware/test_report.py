"""The report, made from a copy of the released deployment."""

import re
import shutil

import numpy as np
import pytest

from phys2real.commands.main import main
from phys2real.hardware.deployment import DeployResult
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.report import write_report
from phys2real.task.settings import Tolerances


@pytest.fixture
def folder(released, tmp_path):
    return DeploymentFolder(shutil.copytree(released / "deployment", tmp_path / "deployment"))


def report(folder):
    write_report(folder)
    return (folder.path / "report.html").read_text()


def drawn_paths(page):
    """The points (n, 2) of the pusher's path and then the object's, in the picture's coordinates."""
    lines = re.findall(r'<g class="\w+-path"><path d="(.*?)"', page)
    return [np.array(re.findall(r"[ML] (\S+) (\S+)", line), dtype=float) for line in lines]


def test_format_1_has_the_default_tolerances_and_no_true_com(folder):
    (trial,) = folder.trials()
    assert (folder.deployment().tolerances, trial.true_com) == (Tolerances(), None)
    page = report(folder)
    assert "Success: within 3 cm and 20°" in page
    assert "True CoM" not in page


def test_the_paths_are_those_of_the_log(folder, whole_log):
    log = whole_log(folder.log(1))
    drawn = np.vstack(drawn_paths(report(folder)))
    logged = np.vstack([np.column_stack([log[f"{part}_y"], log[f"{part}_x"]])[::5] for part in ("pusher", "object")])
    # The robot's x points up the picture and its y to the left, on one scale.
    scale = np.ptp(logged[:, 0]) / np.ptp(drawn[:, 0])
    assert scale * (drawn[0] - drawn) == pytest.approx(logged - logged[0], abs=1e-4)


def never_seen(lines):
    return [lines[0], *(re.sub(rb"(,[^,]*){3}", b",,,", line, count=1) for line in lines[1:])]


@pytest.mark.parametrize(
    ("damage", "lines_drawn"),
    [
        (lambda lines: None, 0),
        (lambda lines: [], 0),
        (lambda lines: lines[:1], 0),
        (lambda lines: [bytes(range(256))], 0),
        (lambda lines: [*lines[:9], b"a,b,c,d,e,f\n", *lines[9:]], 0),
        (lambda lines: lines[:2], 2),
        (lambda lines: [*lines[:50], lines[50][:14]], 2),
        (lambda lines: [*lines[:50], bytes(4096)], 2),
        (never_seen, 1),
    ],
    ids=["missing", "empty", "header", "binary", "words", "one row", "cut off", "zeroed", "never seen"],
)
def test_a_damaged_log_costs_at_most_its_paths(folder, damage, lines_drawn):
    log = folder.log(1)
    lines = damage(log.read_bytes().splitlines(keepends=True))
    log.unlink()
    if lines is not None:
        log.write_bytes(b"".join(lines))
    page = report(folder)
    paths = drawn_paths(page)
    assert "1 of 1 attempt succeeded" in page
    assert len(paths) == lines_drawn
    assert all(np.isfinite(path).all() for path in paths)


def test_the_terminal_leads_with_the_outcome_and_says_that_its_table_is_a_sample(capfd, folder, monkeypatch):
    (success,) = folder.trials()
    trials = [success.model_copy(update={"number": number, "stop": "time_limit"}) for number in range(1, 13)]
    trials += [success.model_copy(update={"number": 13, "success": False, "stop": "time_limit"})]
    trials += [success.model_copy(update={"number": 14, "success": False, "stop": "force"})]
    result = DeployResult(trials, True, folder.path, pushed="tblock")
    monkeypatch.setattr("phys2real.commands.deploy.DeployConfig.deploy", lambda config: config.on_result(result))

    assert main(["deploy", "tblock", "--robot", "sim"]) == 0
    printed = capfd.readouterr().out
    first, _, sample, _, *rows = printed.splitlines()
    assert first.startswith("12 of 14 attempts succeeded in pushing tblock to its goal in the simulated cell")
    assert "1 ran out of time and 1 stopped because the force on the pusher was too high" in first
    assert sample.startswith("10 of the 14 trials are shown") and [row.split()[0] for row in rows[:3]] == [
        "13",
        "14",
        "1",
    ]
    assert "time_limit" not in printed
    assert f"Replay: phys2real view {folder.path}" in rows
