import csv
import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from phys2real.commands.main import main
from phys2real.estimation.system_id.diagnosis import diagnose
from phys2real.evaluation.logged_trials import open_setup, read_attempts
from phys2real.task.settings import Area, Tolerances
from phys2real.task.twin import TwinFit

NEEDED = ["t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y"]


@pytest.fixture(scope="module")
def examine():
    setup = open_setup("tblock")
    return functools.cache(lambda *logs: diagnose(read_attempts(logs, setup)[0], setup, [], lambda *_: None))


def rewritten(log, path, columns=None, keep=lambda row: True, **changes):
    """`changes` gives each column a function of the row."""
    rows = [{name: float(cell or "nan") for name, cell in row.items()} for row in csv.DictReader(log.open())]
    rows = [row | {name: change(row) for name, change in changes.items()} for row in rows if keep(row)]
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


@pytest.mark.parametrize(
    ("kind", "size", "gap", "name"),
    [
        ("blink", 0.7, "visual", "object lost or frozen"),
        ("freeze", 1.5, "visual", "object lost or frozen"),
        ("flip", np.pi, "visual", "jumps and flips"),
        ("position_noise", 0.003, "sensor", "position noise"),
        ("offset", 0.012, "sensor", "calibration offset"),
        ("clock_lead", 0.15, "sensor", "poses ahead of the arm's clock"),
        ("com", 0.04, "dynamics", "CoM outside the trained region"),
        ("pose_latency", 0.2, "control", "pose latency"),
        ("command_latency", 0.2, "control", "command latency"),
        ("lag", 0.25, "control", "lag of the arm"),
        ("rate_jitter", 0.3, "control", "jitter of the period"),
        ("speed_limit", 0.05, "control", "top speed"),
        ("start_far", 0.05, "task", "start outside the trained area"),
        ("goal_far", 0.05, "task", "goal outside the trained area"),
    ],
)
def test_a_planted_flaw_is_named(examine, planted, kind, size, gap, name):
    found = examine(planted(kind, size)[0])
    assert (found.gap, found.cause.name) == (gap, name)
    if gap == "visual":
        assert found.earliest[1].time == pytest.approx(3.0, abs=0.15)


@pytest.mark.parametrize("is_dense", [True, False])
def test_a_clean_log_has_no_gap(cli, planted, is_dense):
    found = cli("diagnose", "tblock", planted(is_dense=is_dense)[0])
    assert (found["gap"], found["earliest"], found["failures"]) == (None, None, {})
    assert not any(each["is_out"] for each in found["measurements"])
    latency = next(each for each in found["measurements"] if each["name"] == "pose latency")
    assert (latency["trained"], latency["unit"]) == ([0.0, 0.04], "s")


def test_an_offset_is_held_against_what_the_run_corrects(planted):
    log, plan = planted("marker", 0.02, seconds=6)
    setup = open_setup("tblock")
    setup = replace(setup, settings=setup.settings.model_copy(update={"twin": TwinFit(correction=plan.offset())}))
    with_it, without = (diagnose(read_attempts([each], setup)[0], setup, [], print) for each in (log, planted()[0]))
    assert (with_it.gap, with_it.analysis.tracker.alignment.offset.tolist()) == (None, list(plan.offset()))
    assert (without.cause.name, without.cause.value) == ("calibration offset", pytest.approx(0.02, abs=0.002))


def diagnosed_with(log, **settings):
    setup = open_setup("tblock")
    setup = replace(setup, settings=setup.settings.model_copy(update=settings))
    return diagnose(read_attempts([log], setup)[0], setup, [], lambda *_: None)


def test_success_goes_by_the_runs_tolerance(planted):
    log, _ = planted()
    strict = Tolerances(success=(1e-5, 0.1), tight=(1e-5, 0.1))
    lenient = Tolerances(success=(0.5, 3.14))
    outcomes = [diagnosed_with(log, tolerances=each).trials[0].attempt.success for each in (strict, lenient)]
    assert outcomes == [False, True]


@pytest.mark.parametrize(
    ("areas", "name", "distance", "remedy"),
    [
        # The trial goes from (0.5, 0.2) to (0.5, -0.2, 0), which are 0.539 m from the base, at 0.381 rad to each side.
        ({"starts": Area(reach=(0.4, 0.45))}, "start", 0.089, "0.40 to 0.45 m"),
        ({"goals": Area(bearing=(0.0, 0.5))}, "goal", 0.539 * 0.381, "0° to 29° from +x"),
        ({"goals": Area(yaw=(1.0, 2.0))}, "goal", 0.075, "a yaw of 57° to 115°"),
    ],
)
def test_starts_and_goals_are_held_against_their_own_areas(planted, areas, name, distance, remedy):
    found = diagnosed_with(planted()[0], **areas)
    (outside,) = (each for each in found.measurements if each.is_out)
    assert outside.name == f"{name} outside the trained area"
    assert outside.value == pytest.approx(distance, abs=0.008)
    assert remedy in found.next_step


def test_what_the_columns_cannot_tell_is_said(cli, planted):
    found = cli("diagnose", "tblock", rewritten(planted("command_latency", 0.2)[0], "bare.csv", NEEDED))
    assert found["gap"] is None
    assert any("command latency" in text and "target_x" in text for text in found["unknown"])
    assert found["trials"][0]["success"] is None


def test_failures_are_grouped_by_first_cause_and_every_attempt_counts(cli, planted):
    def cut_short(name, *flaw):
        return rewritten(planted(*flaw)[0], f"{name}.csv", keep=lambda row: row["t"] < 5)

    logs = cut_short("a", "blink", 0.7), cut_short("<b>", "freeze", 1.5), cut_short("c", "start_far", 0.05)
    found = cli("diagnose", "tblock", *logs, planted()[0], logs[0])
    assert found["failures"] == {
        "visual: object lost or frozen": ["a", "<b>"],
        "task: start outside the trained area": ["c"],
    }
    assert (found["attempts"], found["gap"]) == (4, "visual")
    page = Path(found["report"]).read_text()
    assert (page.count("<img"), "2 of 4 attempts" in page, "&lt;b&gt; ended off the goal" in page) == (4, True, True)


def test_the_summary_puts_each_measurement_beside_its_range(capfd, planted, tmp_path):
    assert main(["diagnose", "tblock", str(planted("pose_latency", 0.2)[0]), "--out", str(tmp_path / "out")]) == 0
    lines = [" ".join(line.split()) for line in capfd.readouterr().out.splitlines()]
    assert any(line.startswith("control pose latency") and "0 to 40 ms 20 ms OUTSIDE" in line for line in lines)
    assert "to push tblock" in lines[0] and "in the control loop: pose latency is" in lines[0]
    assert [line.split(":")[0] for line in lines[-3:]] == ["Earliest divergence", "Next step", "Report"]


def test_a_trial_that_stopped_early_has_its_object_and_stop_named_and_no_empty_rows(capfd, checkout, tmp_path):
    folder = Path(shutil.copytree(checkout / "tests/released/format-2/deployment-obstacles", tmp_path / "stopped"))
    log, record = folder / "trial-001.csv", folder / "trial-001.json"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:20]))
    stop = {"stop": "force", "detail": "The rod felt 31 N.", "success": False, "tight": False}
    record.write_text(json.dumps(json.loads(record.read_text()) | stop))

    assert main(["diagnose", "any", str(folder), "--out", str(tmp_path / "out")]) == 0
    printed = capfd.readouterr().out
    assert printed.startswith(
        "The one attempt to push plate stopped because the force on the pusher was too high (force)."
    )
    assert "The rod felt 31 N." in printed and "at least 6 pushes" in printed and len(printed.splitlines()) < 10
    assert "cannot tell" not in printed + (tmp_path / "out/report.html").read_text()
    stored = json.loads((tmp_path / "out/diagnosis.json").read_text())
    assert stored["object"] == "plate" and sum(each["value"] is None for each in stored["measurements"]) > 15


@pytest.mark.parametrize("lost_bytes", [3, 40])
def test_a_log_cut_off_by_a_crash_is_read_up_to_the_cut(cli, planted, lost_bytes):
    Path("cut.csv").write_bytes(planted("pose_latency", 0.2)[0].read_bytes()[: -lost_bytes - 2])
    found = cli("diagnose", "tblock", "cut.csv")
    assert found["gap"] == "control"
    assert any("cut" in text for text in found["warnings"])


def test_a_trial_that_is_cut_off_on_its_way_is_no_failure(cli, planted):
    Path("cut.csv").write_text("".join(planted()[0].read_text().splitlines(keepends=True)[:100])[:-30])
    assert cli("diagnose", "tblock", "cut.csv")["trials"][0]["success"] is None


def test_missing_rows_are_a_warning_and_not_jitter(cli, planted):
    found = cli("diagnose", "tblock", rewritten(planted()[0], "holed.csv", keep=lambda row: not 4 < row["t"] < 5.5))
    assert (found["gap"], found["warnings"]) == (None, ["holed.csv has no rows for 1.5 s, from t = 4.0 s."])


@pytest.mark.slow
def test_logs_from_before_and_after_a_change_are_said_to_disagree(cli, planted):
    logs = planted()[0], planted("marker", 0.02, seed=12)[0], planted("pose_latency", 0.3, seed=13)[0]
    for command in (["diagnose"], ["fit", "--out", "twin.json"]):
        assert "analyse them separately" in " ".join(cli(command[0], "tblock", *logs, *command[1:])["warnings"])


@pytest.mark.parametrize(
    ("command", "run", "logged"), [(["diagnose"], "hammer", "tblock"), (["fit", "--out", "a.json"], "tblock", "hammer")]
)
def test_a_log_of_another_object_is_reported(cli, planted, command, run, logged):
    found = cli(command[0], run, planted(name=logged)[0], *command[1:])
    assert (
        "another object" in found["warnings"][0] and "may be a log of another object" in found["summary"].split(". ")[0]
    )
    if command == ["diagnose"]:
        assert found["next_step"].startswith(f"Check that the log is of {run}")
        assert Path(found["report"]).read_text().count("may be a log of another object") == 1


def test_fit_asks_for_no_more_trials_of_what_may_be_another_object(planted, tmp_path, capfd):
    assert main(["fit", "hammer", str(planted()[0]), "--out", str(tmp_path / "twin.json")]) == 0
    printed = capfd.readouterr().out
    assert "another object" in printed.splitlines()[0] and "Add trials" not in printed
    assert "Next step: Check that the log is of hammer" in printed


def test_one_log_of_another_object_among_several_is_counted_first(examine, planted):
    found = examine(planted()[0], planted(seed=12)[0], planted(name="hammer")[0])
    assert found.summary.startswith("1 of the 3 logs may be of another object than tblock")


@pytest.mark.parametrize("column", ["target_x", "goal_x"])
def test_columns_that_cannot_be_used_are_to_be_mended_and_not_said_to_be_missing(examine, planted, tmp_path, column):
    found = examine(rewritten(planted()[0], tmp_path / "log.csv", **{column: lambda row: 1000 * row[column]}))
    assert found.next_step.startswith(f"Fix the columns {column}") and f"usable values in {column}" in found.lacking


def test_attempts_that_all_ended_alike_are_counted_once(examine, planted):
    found = examine(planted()[0])
    (trial,) = found.trials

    def tally(*endings):
        attempts = [replace(trial.attempt, success=success, stop=stop) for success, stop in endings]
        return replace(found, trials=[replace(trial, attempt=attempt) for attempt in attempts]).summary

    late = False, "time_limit"
    assert tally(late, late).startswith("Both attempts to push tblock ran out of time. No sim-to-real gap")
    assert tally(late, late, (False, None)).startswith("All 3 attempts to push tblock failed: 2 ran out of time and 1 ")
    assert "1 succeeded and 2 failed. Both failures ran out of time." in tally(late, late, (True, None))
    assert tally(*[(None, None)] * 12).startswith("It is not known whether the 12 attempts to push tblock reached")


@pytest.mark.long
def test_real_pushes_of_a_triangle_are_no_t_block(cli, real_data):
    assert "another object" in cli("diagnose", "tblock", real_data / "pushes/flat.csv")["warnings"][0]


def test_late_commands_show_in_a_sparse_log(examine, planted):
    assert examine(planted("command_latency", 0.2, is_dense=False)[0]).gap == "control"


@pytest.mark.long
def test_late_commands_in_a_sparse_log_are_diagnosed_whatever_the_doubt_about_its_object(cli, real_data):
    assert cli("diagnose", "tblock", real_data / "faults/log-late-commands.csv")["gap"] == "control"


@pytest.mark.parametrize(
    "spoil",
    [
        {"keep": lambda row: row["t"] < 0.12},
        {"object_x": lambda row: row["object_x"] if row["t"] == 0 else ""},
        {"pusher_x": lambda row: 0.3, "pusher_y": lambda row: 0.4},
        {"target_x": lambda row: "", "goal_yaw": lambda row: "nan"},
        {"target_x": lambda row: 1e9 * row["t"], "goal_x": lambda row: 1e9},
        {"t": lambda row: 1.8e9 + round(row["t"], 1)},
    ],
)
def test_an_odd_log_gets_an_answer_or_one_line(capfd, planted, tmp_path, spoil):
    log = str(rewritten(planted(seconds=7)[0], tmp_path / "odd.csv", **spoil))
    for command in ("diagnose", "fit"):
        status = main([command, "tblock", log, "--out", str(tmp_path / command), "--json"])
        printed = capfd.readouterr()
        assert (status, bool(printed.out)) in ((0, True), (2, False)), printed.err


def test_bad_arguments_are_refused(cli, planted):
    log = planted()[0]
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("mine")
    assert "Name the object or the run first" in cli("diagnose", "tblock", status=2)
    assert "holds no push log" in cli("diagnose", "tblock", "taken", status=2)
    assert "is not a run" in cli("diagnose", "nothing", log, status=2)
    assert "already exists" in cli("diagnose", "tblock", log, "--out", "taken", status=2)
    assert "already exists" in cli("fit", "tblock", log, "--out", "taken/notes.txt", status=2)
    assert "--pusher-radius" in cli("fit", "tblock", log, "--out", "a.json", "--pusher-radius", 10, status=2)
    assert Path("taken/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("friction", [0.02, 0.5])
def test_a_slick_rod_is_named_and_a_usual_one_is_not(cli, planted, friction):
    log, _ = planted("rod_friction", friction)
    (found,) = [each for each in cli("diagnose", "tblock", log)["measurements"] if each["name"] == "rod friction"]
    assert found["is_out"] == (friction < 0.1)


def test_a_tracker_that_doubts_itself_is_the_visual_gap(planted, examine, tmp_path):
    log, _ = planted()
    sure = examine(rewritten(log, tmp_path / "sure.csv", confidence=lambda row: 0.9)).to_json()
    dips = rewritten(log, tmp_path / "dips.csv", confidence=lambda row: 0.55 if 3 < row["t"] < 3.5 else 0.9)
    unsure = examine(dips).to_json()
    assert (sure["gap"], unsure["gap"]) == (None, "visual")
    assert unsure["earliest"]["time"] == pytest.approx(3.0, abs=0.1) and "0.55" in unsure["earliest"]["what"]
