"""A run stays what was trained, whatever it is configured with."""

import pytest

from phys2real import InputError
from phys2real.runs.compatibility import departures
from phys2real.runs.run import ConfiguredRun, Run


def test_a_task_file_changes_the_configured_run_but_not_what_is_built_into_its_graphs(tmp_path):
    trained = Run.open("tblock")
    task = tmp_path / "task.toml"
    task.write_text("rate = 2\nwindow = 3\ncorrection = [0.01, 0, 0, 0, 0]\n[trial]\nseconds = 9")
    run = trained.configured().with_task(task)
    assert (run.settings.rate, run.protocol.trial.seconds) == (2, 9)
    assert (run.settings.window, run.settings.twin) == (trained.settings.window, trained.settings.twin)
    assert run.trained == Run.open("tblock")
    assert run.is_paced and not list(departures(run))


def test_a_run_for_any_object_has_none_until_it_is_given_one():
    run = ConfiguredRun.open("any")
    with pytest.raises(InputError, match="must be told which"):
        _ = run.scene
    assert run.with_object("hammer").obj.name == "hammer" and run.trained.own_object is None


def test_a_change_to_the_wrong_part_is_refused():
    with pytest.raises(TypeError, match="TaskSettings has no field 'table'"):
        ConfiguredRun.open("tblock").with_settings(table=())
