"""Weight from force. tests/hardware has the same against MuJoCo's contact forces."""

import csv
import functools
import re

import numpy as np
import pytest
from planted.catalogue import Plan
from planted.logs import write_planar_log

from phys2real import InputError, identify
from phys2real.estimation import weighing
from phys2real.geometry.poses import length, rotate, to_base_frame
from phys2real.objects.importing.pipeline import import_mesh

PLAN = Plan("weighed", None, "clean", 0.0, "tblock", 11)


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    """A log's header and rows, and the force for each newton that sliding straight takes, by the ellipsoid."""
    with write_planar_log(PLAN, tmp_path_factory.mktemp("log"), seconds=14).open() as file:
        header, *rows = csv.reader(file)
    rows = np.array(rows, float)
    pose = np.column_stack([rows[:, 1:3], np.unwrap(rows[:, 3])])
    motion = np.column_stack([to_base_frame(PLAN.com, pose), 0.075 * pose[:, 2]])
    twist = np.pad(motion[4:] - motion[:-4], ((2, 2), (0, 0)))
    return header, rows, twist[:, :2] / length(twist)[:, None] * (length(twist) > 0.004)[:, None]


@pytest.fixture
def weighed(pushed, tmp_path):
    header, rows, unit_force = pushed
    bias = 2.0 * np.sin(7 * rows[:, [5, 4]] + (1, 2))

    def run(newtons, names=("force_x", "force_y"), written=lambda force: force, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        force = written(newtons * unit_force + bias)
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([[*header, *names], *([*a, *b] for a, b in zip(rows, force, strict=True))])
        return identify("tblock", path, out=path.with_suffix(""), **options)

    return run


def test_the_force_gives_mass_times_friction_despite_its_bias_and_with_either_sign(weighed):
    found = weighed(4.9, mass=1.25)
    assert found.mass_times_friction.mean == pytest.approx(0.5, rel=0.15)
    assert found.table_friction.mean == pytest.approx(found.mass_times_friction.mean / 1.25)
    assert found.to_json()["table_friction"] == found.table_friction.model_dump()
    mirrored = weighed(4.9, ("Force X [N]", "force_y (N)"), np.negative)
    assert mirrored.mass_times_friction.mean == pytest.approx(found.mass_times_friction.mean, rel=0.02)
    assert mirrored.table_friction is None


def turned(degrees):
    return lambda force: rotate(force, np.radians(np.broadcast_to(degrees, len(force))))


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (turned(45), r"4\d° anticlockwise"),
        (turned(90), "mounted turned"),
        (turned(150), r"[23]\d° clockwise"),
        (lambda force: force * (1, -1), "mirrored"),
        (lambda force: force[:, ::-1], "mirrored"),
    ],
)
def test_a_force_in_another_fixed_frame_gives_the_same_weight_and_the_cause(weighed, written, cause):
    found = weighed(4.9, written=written)
    assert found.mass_times_friction.mean == pytest.approx(0.5, rel=0.15)
    assert re.search(cause, " ".join(found.warnings))


def test_a_force_in_a_frame_that_turns_gives_no_weight_but_the_cause(weighed, pushed):
    _, rows, _ = pushed
    found = weighed(4.9, written=turned(25 * rows[:, 0]))
    assert found.mass_times_friction is None and "turns with the tool" in " ".join(found.warnings)


@pytest.mark.parametrize("newtons", [1.0, 4.9])
def test_a_bias_or_noise_is_not_taken_for_another_frame(weighed, newtons):
    noise = np.random.default_rng(0).normal
    found = weighed(newtons, written=lambda force: force + noise(0, 1.5, force.shape))
    assert "The force" not in " ".join(found.warnings)


@pytest.mark.slow
def test_real_forces_are_blamed_only_once_they_are_turned(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(weighing, "LEAST_WINDOWS", 2)  # these pushes last about a second
    monkeypatch.setattr(weighing, "SURE_SHARE", 0.3)
    (folder := tmp_path / "hexagon").mkdir()
    import_mesh(real_data / "forces/hexagon.stl", folder, "hexagon", 1.0, keep_frame=True)
    log = real_data / "forces/hexagon.csv"
    found = identify(folder, log, pusher_radius=0.00475, out=tmp_path / "as measured")
    assert found.mass_times_friction.mean == pytest.approx(0.49, rel=0.1) and not found.warnings

    rows = np.loadtxt(log, delimiter=",", skiprows=1)
    rows[:, -2:] = turned(90)(rows[:, -2:])
    np.savetxt(tmp_path / "turned.csv", rows, delimiter=",", header=log.read_text().split()[0])
    found = identify(folder, tmp_path / "turned.csv", pusher_radius=0.00475, out=tmp_path / "turned")
    assert found.mass_times_friction.mean == pytest.approx(0.49, rel=0.1) and "mounted turned" in found.warnings[0]


def test_the_magnitude_alone_does_for_a_heavy_object(weighed):
    found = weighed(14.7, ["force"], functools.partial(np.linalg.norm, axis=1, keepdims=True))
    assert found.mass_times_friction.mean == pytest.approx(1.5, rel=0.15)


@pytest.mark.parametrize(
    ("newtons", "options", "warning"),
    [
        (0.05, {}, "too light to weigh"),
        (4.9, {"mass": 0.01}, "No table explains"),
        (4.9, {"written": lambda force: np.full(force.shape, "high")}, "The force is not used"),
        (4.9, {"names": ("a", "b"), "mass": 1.0}, "The mass is not used"),
    ],
)
def test_a_force_that_does_not_tell_is_said_so_and_costs_nothing_else(weighed, newtons, options, warning):
    found = weighed(newtons, **options)
    assert found.mass_times_friction is None and found.table_friction is None
    assert warning in " ".join(found.warnings)
    assert np.abs(np.subtract(found.belief.mean, PLAN.com)).max() < 0.02


@pytest.mark.parametrize("mass", [0, -1, 620, float("nan"), "heavy"])
def test_a_mass_that_is_not_in_kilograms_is_refused(mass):
    with pytest.raises(InputError, match="in kilograms"):
        identify("tblock", "unread.csv", mass=mass)
