"""Weight from force. tests/robot has the same against MuJoCo's contact forces."""

import csv
import functools

import numpy as np
import pytest
from benchmarks.planted import planar
from benchmarks.planted.catalogue import Plan

from phys2real import InputError, identify
from phys2real.geometry.poses import length, to_base_frame

PLAN = Plan("weighed", None, "clean", 0.0, "tblock", 11)


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    """A log's header and rows, and the force for each newton that sliding straight takes, by the ellipsoid."""
    with planar.write_log(PLAN, tmp_path_factory.mktemp("log"), seconds=14).open() as file:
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
