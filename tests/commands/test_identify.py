import json
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import phys2real
from phys2real import Belief, InputError
from phys2real.commands.main import main
from phys2real.core.logs import csv_reading
from phys2real.core.logs.reading import read_log
from phys2real.estimation.prior import read_prior
from phys2real.objects.importing.pipeline import import_mesh

HEADER = ["episode", "t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y"]


@pytest.fixture(scope="module")
def rows(simulate):
    """Three planar trials of the scenario `top`, whose CoM is at (0, 0.061)."""
    episodes = simulate("vlm", episodes=3, steps=35, seed=5)
    poses = np.array([episode.true_pose for episode in episodes]) + np.random.default_rng(0).normal(
        0, 0.0003, (3, 36, 3)
    )
    steps = np.concatenate([poses, [episode.rod for episode in episodes]], axis=-1)
    return [
        [n, round(0.4 * k, 1), *step.round(5).tolist()] for n, trial in enumerate(steps) for k, step in enumerate(trial)
    ]


def as_text(rows, header=HEADER, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in [header, *rows])


def scaled(rows, *factors):
    return [[*row[:2], *(value * factor for value, factor in zip(row[2:], factors, strict=True))] for row in rows]


@pytest.fixture
def identify(tmp_path, capfd):
    """The JSON; or, given a status, the message."""

    def run(log, *options, obj="tblock", status=0):
        if isinstance(log, str | bytes):
            (path := tmp_path / "my log.CSV").write_bytes(log.encode() if isinstance(log, str) else log)
        found = main(["identify", *map(str, [obj, path if isinstance(log, str | bytes) else log, *options]), "--json"])
        printed = capfd.readouterr()
        assert found == status, printed.err
        assert not status or (not printed.out and len(printed.err.splitlines()) == 1)
        return printed.err if status else json.loads(printed.out)

    return run


def test_it_finds_the_com_and_leaves_a_prior_file_and_a_picture(rows, identify, tmp_path):
    (tmp_path / "wrong.json").write_text('{"mean": [0, -0.02], "sigma": [0.005, 0.01]}')
    found = identify(as_text(rows), "--prior", "wrong.json")
    errors, sigma = np.abs(np.subtract(found["com"]["mean"], (0, 0.061))), np.array(found["com"]["sigma"])
    assert (errors < 2.5 * sigma).all() and (sigma < 0.008).all()
    assert found["prior_is_contradicted"] and "contradict" in found["warnings"][0] and found["pushes"] > 25
    assert list(read_prior(tmp_path / found["prior"]).mean) == found["com"]["mean"]
    assert Image.open(found["picture"]).width > 400 and not {"mass", "table_friction"} & set(found)
    assert "already exists" in identify(as_text(rows), "--out", "identified/tblock-1", status=2)


def test_the_function_takes_one_log_and_a_belief_and_gives_what_the_command_prints(rows, identify, tmp_path):
    (tmp_path / "prior.json").write_text('{"mean": [0, 0.04], "sigma": [0.02, 0.02]}')
    printed = identify(as_text(rows[:36]), "--prior", "prior.json")
    found = phys2real.identify("tblock", "my log.CSV", prior=Belief((0, 0.04), (0.02, 0.02)), out="found")
    assert read_prior(found.prior_file) == found.belief
    assert sorted(path.name for path in found.folder.iterdir()) == ["posterior.png", "prior.json"]
    assert json.loads(json.dumps(found.to_json())) == printed | {
        "picture": "found/posterior.png",
        "prior": "found/prior.json",
    }


@pytest.mark.parametrize(("count", "remedy"), [(0, "and then the logs"), (2001, "Give 1 to 2,000 push logs")])
def test_no_logs_or_too_many_are_refused(count, remedy):
    with pytest.raises(InputError, match=remedy):
        phys2real.identify("tblock", ["log.csv"] * count)


def swapped(rows):
    return [*rows[:10], rows[12], rows[10], rows[11], *rows[13:]]


VARIANTS = {
    "semicolons and decimal commas": lambda rows: as_text(rows, separator=";").replace(".", ","),
    "quoted decimal commas": lambda rows: as_text([[f'"{cell}"'.replace(".", ",") for cell in row] for row in rows]),
    "tabs in UTF-16": lambda rows: as_text(rows, separator="\t", end="\r\n").encode("utf-16"),
    "a BOM and capitals": lambda rows: as_text(rows, [f" {name.title().replace('_', ' ')}" for name in HEADER]).encode(
        "utf-8-sig"
    ),
    "other columns and order": lambda rows: as_text(
        [["a b", *row[::-1], ""] for row in rows], ["note", *HEADER[::-1], ""]
    ),
    "a title in Latin-1": lambda rows: f"sep=,\nEssai n° 3, poussée\n\n{as_text(rows)}".encode("latin-1"),
    "empty rows": lambda rows: as_text([each for row in rows for each in (row, [], [""] * 7)]).rstrip(),
    "a header repeated": lambda rows: as_text(rows[:36]) + as_text(rows[36:]),
    "rows repeated": lambda rows: as_text([each for row in rows for each in (row, row)]),
    "rows out of order": lambda rows: as_text(swapped(rows)),
    "newest first": lambda rows: as_text(sorted(rows, key=lambda row: (row[0], -row[1]))),
    "sorted by time": lambda rows: as_text(sorted(rows, key=lambda row: row[1])),
    "a clock that starts again": lambda rows: as_text([row[1:] for row in rows], HEADER[1:]),
    "a timestamp that goes back": lambda rows: as_text([*rows[:14], [0, 0.0, *rows[14][2:]], *rows[15:]]),
    "wrapped angles": lambda rows: as_text([[*row[:4], row[4] % math.tau, *row[5:]] for row in rows]),
    "a row of units": lambda rows: as_text([["", "s", "mm", "m", "rad", "m", "m"], *scaled(rows, 1000, 1, 1, 1, 1)]),
    "degrees from Windows": lambda rows: (
        as_text(scaled(rows, 1, 1, 180 / math.pi, 1, 1)).replace("yaw", "yaw (°)").encode("cp1252")
    ),
    "a note of two lines": lambda rows: as_text([[*row, '"slipped,\nand 2 more"'] for row in rows], [*HEADER, "note"]),
    "episodes called #1": lambda rows: as_text([[f"#{row[0]}", *row[1:]] for row in rows]) + "# the end, at 17.30\n",
    "named units": lambda rows: as_text(
        scaled(rows, 1000, 1000, 180 / math.pi, 100, 1),
        ["episode", "t (s)", "object_x [mm]", "object_y_mm", "object_yaw (°)", "pusher_x(cm)", "pusher_y [m]"],
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_log_as_a_spreadsheet_saves_it_reads_as_a_clean_one(rows, tmp_path, variant):
    saved = VARIANTS[variant](rows)
    (tmp_path / "log.csv").write_bytes(saved.encode() if isinstance(saved, str) else saved)
    log = read_log(tmp_path / "log.csv", 0.07)
    assert len(log.episodes) == 3 and not log.warnings
    found = np.vstack([np.column_stack([each.pose, each.rod]) for each in log.episodes]) - np.array(rows)[:, 2:]
    assert np.allclose(np.sin(found / 2), 0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: as_text(scaled(rows, 1000, 1000, 1, 1000, 1000)), "millimetres"),
        (lambda rows: as_text(scaled(rows, 1, 1, 1, 1000, 1000)), "millimetres"),
        (lambda rows: as_text(scaled(rows, 1, 1, 180 / math.pi, 1, 1)), "degrees"),
        (lambda rows: as_text(rows).replace(".", ","), "semicolons"),
        (lambda rows: as_text(rows).replace("pusher_y", "y"), "no column pusher_y"),
        (lambda rows: as_text(rows).replace("episode", "T"), "two columns called t"),
        (lambda rows: as_text([*rows[:5], [0, 2, "=1+1", 0, 0, 0, 0]]), "Line 7"),
        (lambda rows: as_text([*rows[:5], [0, 2, "inf", 0, 0, 0, 0]]), "Line 7"),
        (lambda rows: as_text([]), "no row"),
        (lambda rows: b"", "no column"),
        (lambda rows: b"PK\x03\x04", "workbook"),
    ],
)
def test_a_mistake_is_named(rows, identify, spoil, message):
    assert message in identify(spoil(rows), status=2)


def test_a_log_past_the_limit_or_a_radius_in_millimetres_is_refused(rows, identify, monkeypatch):
    assert "in metres" in identify(as_text(rows), "--pusher-radius", 10, status=2)
    monkeypatch.setattr(csv_reading, "MAX_BYTES", 1000)
    assert "larger than" in identify(as_text(rows), status=2)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 40), st.text('0123456789,;.-e"\n\r\0 nan', max_size=9))))
def test_damage_never_gives_anything_but_a_log_or_a_message(rows, tmp_path, edits):
    text = as_text(rows[:20])
    for place, length, inserted in edits:
        text = text[:place] + inserted + text[place + length :]
    (tmp_path / "log.csv").write_text(text)
    try:
        episodes = read_log(tmp_path / "log.csv", 0.07).episodes
    except InputError as error:
        assert "log.csv" in str(error)
    else:
        assert all(np.isfinite(each.rod).all() and len(each.t) == len(each.pose) for each in episodes)


def test_a_cut_off_log_is_read_up_to_the_cut(rows, identify):
    found = identify(as_text(rows)[:-15])
    assert "cut off in line 109" in found["warnings"][0] and found["pushes"] > 25


def test_a_log_without_contact_teaches_nothing(identify, tmp_path):
    (tmp_path / "prior.json").write_text('{"mean": [0, 0.04], "sigma": [0.005, 0.014]}')
    for pose in ([0.5, 0, 0], [""] * 3):
        found = identify(as_text([[0, k / 50, *pose, 0.3, k / 1000] for k in range(200)]), "--prior", "prior.json")
        assert found["com"] == {"mean": [0, 0.04], "sigma": [0.005, 0.014]} and found["pushes"] == 0
        assert "Nothing was learned" in found["warnings"][0] and "support_radius" not in found


def test_the_order_of_episodes_and_a_log_given_twice_change_nothing(rows, identify):
    again = [[row[0] + 3, *row[1:]] for row in rows]
    clean, backwards, twice = (identify(as_text(each)) for each in (rows, rows[::-1], rows + again))
    assert clean["com"] == backwards["com"] == twice["com"] and "given twice" in twice["warnings"][0]
    assert "milliseconds" in identify(as_text([[row[0], 1000 * row[1], *row[2:]] for row in rows]))["warnings"][0]


def test_a_log_of_another_object_is_noticed(rows, identify):
    assert any("this object" in warning for warning in identify(as_text(rows), obj="hammer")["warnings"])
    assert not identify(as_text(rows))["warnings"]


@pytest.mark.slow
def test_real_pushes_give_the_true_com_and_tell_the_supports_apart(real_data, identify, tmp_path):
    (folder := tmp_path / "triangle").mkdir()
    import_mesh(real_data / "pushes/triangle.stl", folder, "triangle", 1.518, keep_frame=True)
    (tmp_path / "off.json").write_text('{"mean": [0.09, 0.05], "sigma": [0.03, 0.03]}')
    options, spreads = ("--prior", "off.json", "--pusher-radius", 0.001), []
    for name in ("narrow", "medium", "wide"):
        found = identify(real_data / f"pushes/feet_{name}.csv", *options, obj=folder)
        errors, sigma = np.abs(np.subtract(found["com"]["mean"], 0.05)), np.array(found["com"]["sigma"])
        assert (errors < 2 * sigma).all() and (sigma < 0.008).all() and found["pushes"] == 50 and not found["warnings"]
        spreads.append(found["support_radius"]["mean"])
    assert spreads[0] < 0.7 * spreads[1] < 0.7**2 * spreads[2]

    for radius in (0.005, 0.01):
        (warning,) = identify(real_data / "pushes/flat.csv", "--pusher-radius", radius, obj=folder)["warnings"]
        assert "--pusher-radius" in warning

    lines = [line.split(",") for line in (real_data / "pushes/flat.csv").read_text().splitlines()]
    in_degrees = [[*cells[:4], cells[4] and math.degrees(float(cells[4])), *cells[5:]] for cells in lines[1:]]
    assert "degrees" in identify(as_text(in_degrees), *options, obj=folder, status=2)
