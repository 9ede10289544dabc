"""No number in a file that people write or edit can be far too large without a word."""

import copy
import json
import logging
import shutil
import tomllib

import pytest

from phys2real import InputError
from phys2real.core.files import read_record
from phys2real.estimation.prior import read_prior, require_on_object
from phys2real.estimation.system_id.twin import QUANTITIES, Twin
from phys2real.hardware.cell import EXAMPLE_CELL, read_cell
from phys2real.hardware.simulated_cell.client import DEFAULT_CELL
from phys2real.hardware.simulated_cell.setups import true_calibration
from phys2real.objects.model import PushObject, find_object, load_object
from phys2real.perception.calibration.file import Calibration
from phys2real.runs.run import SHIPPED_RUNS, Run
from phys2real.task.file import TaskFile, read_task
from phys2real.task.settings import GENERAL_TASK

TBLOCK = load_object("tblock")
TAG = {"kind": "apriltag", "tag": 0, "size": 0.05, "camera": 0, "resolution": [1280, 720]}
TAG |= {"intrinsics": [900.0, 900.0, 640.0, 360.0], "distortion": [0.0] * 5}
SITUATION = {"start": [0.5, 0.0, 0.0], "goal": [0.5, 0.1, 0.0], "rod": [0.4, 0.0]}
NAMES = {"tag", "camera", "format_version", "source"}
"""Numbers that only name or record something."""


def places(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in NAMES:
                yield from places(item, (*path, key))
    elif type(value) in (int, float):
        yield path


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(as_toml, value)) + "]" if isinstance(value, list) else json.dumps(value)


def plain(record):
    return record.model_dump(mode="json", exclude_none=True)


TASK = plain(TaskFile(settings=GENERAL_TASK)) | {
    "observations": [{"name": "turn_left", "scale": 1.0}],
    "trial": {"start": [0.5, 0.2, 0.0], "goal": [0.5, -0.2, 0.0], "then": [[0.5, 0.0, 0.0]], "seconds": 40},
    "starts": {"reach": [0.4, 0.6], "bearing": [-0.5, 0.5], "yaw": [-1.0, 1.0]},
    "focus": {"com": [[0.0, 0.0], [0.01, 0.0], [0.0, 0.01]], "situations": [SITUATION]},
}
MEASURED = {name: {"mean": 0.01, "sigma": 0.01} for name in QUANTITIES}
FILES = {
    "cell.toml": (tomllib.loads(EXAMPLE_CELL.read_text()), read_cell),
    "camera.toml": (tomllib.loads(EXAMPLE_CELL.read_text()) | {"tracker": TAG}, read_cell),
    "task.toml": (TASK, lambda path: read_task(path, TaskFile())),
    "prior.json": ({"mean": [0, 0], "sigma": [0.01, 0.01]}, lambda path: require_on_object(read_prior(path), TBLOCK)),
    "object.json": (plain(TBLOCK), lambda path: read_record(path, PushObject, "")),
    "calibration.json": (
        plain(true_calibration(DEFAULT_CELL, TBLOCK)) | {"residuals": [0.0]},
        lambda path: read_record(path, Calibration, ""),
    ),
    "twin.json": (
        {"object": "t", "outline": "o", "pusher_radius": 0.01, "failures": [SITUATION], **MEASURED},
        lambda path: read_record(path, Twin, ""),
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_each_number_has_a_range(tmp_path, caplog, name):
    content, read = FILES[name]

    def is_noticed(content):
        lines = (f"{key} = {as_toml(value)}" for key, value in content.items())
        (tmp_path / name).write_text("\n".join(lines) if name.endswith("toml") else json.dumps(content))
        caplog.clear()
        try:
            with caplog.at_level(logging.WARNING):
                read(tmp_path / name)
        except InputError:
            return True
        return bool(caplog.text)

    assert not is_noticed(content)
    unnoticed = []
    for path in places(content):
        holder = changed = copy.deepcopy(content)
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = 600_000
        if not is_noticed(changed):
            unnoticed.append(path)
    assert not unnoticed


def test_a_workspace_in_millimetres_is_refused(tmp_path):
    (tmp_path / "cell.toml").write_text(EXAMPLE_CELL.read_text().replace("outer = 0.76", "outer = 600"))
    with pytest.raises(InputError, match=r"workspace\.outer.*metres"):
        read_cell(tmp_path / "cell.toml")


def test_an_edited_run_or_object_still_opens_with_a_warning(tmp_path, caplog):
    shutil.copytree(SHIPPED_RUNS / "tblock", tmp_path / "run")
    shutil.copytree(find_object("tblock"), tmp_path / "object")
    for file, old, new in (
        ("run/run.json", '"outer": 0.78', '"outer": 780'),
        ("object/object.json", '"mass": 0.', '"mass": 90.'),
    ):
        (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    assert Run.open(tmp_path / "run").settings.workspace.outer == 780 and "workspace.outer" in caplog.text
    assert load_object(tmp_path / "object").mass > 90 and "kilograms" in caplog.text
