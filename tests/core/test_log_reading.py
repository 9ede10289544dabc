"""No row of a push log is lost in silence, and its clock is read right."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phys2real import InputError, identify
from phys2real.core.logs.reading import read_log

COLUMNS = ["episode", "t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y", "note"]
TIMES = 0.005 + 0.07 * np.arange(40)


def row_at(t, episode=0):
    """The object and the rod move steadily, each at its own speed."""
    return dict(zip(COLUMNS, [episode, t, 0.5, 0.01 * t, 0.02 * t, 0.4, 0.05 * t, ""], strict=True))


def write(path, rows, columns=COLUMNS, separator=","):
    lines = [columns, *([row[name.split()[0]] for name in columns] for row in rows)]
    path.write_text("".join(separator.join(map(str, line)) + "\n" for line in lines))
    return path


UNSEEN = dict.fromkeys(("object_x", "object_y", "object_yaw"), "")
NO_ROD = dict.fromkeys(("pusher_x", "pusher_y"), "")
SPOILERS = [
    UNSEEN,
    NO_ROD,
    UNSEEN | NO_ROD,
    dict.fromkeys(UNSEEN, "#N/A"),
    *({"t": text} for text in ("", "#N/A", "# 1.5")),
    *({"episode": text} for text in ("#4", "", '"a', "# b")),
    *({"note": text} for text in ('"slipped', 'a 2" nail', '"', "# no", '"a\nb"', "\x0c", "\x85")),
    {"object_yaw": ""},
    {"pusher_x": "-"},
]


@given(
    st.permutations(COLUMNS), st.dictionaries(st.integers(0, 39), st.sampled_from(SPOILERS)), st.sampled_from(",;\t")
)
def test_every_row_is_read_or_counted_in_a_warning(tmp_path_factory, columns, spoilers, separator):
    rows = [row_at(t) | spoilers.get(index, {}) for index, t in enumerate(TIMES)]
    try:
        log = read_log(write(tmp_path_factory.mktemp("log") / "a.csv", rows, columns, separator), 0.05)
    except InputError as error:
        assert re.match(r"Line \d+ of", str(error))
        return
    left_out = [int(text.split()[0]) for text in log.warnings if re.search(r"left out, the first in line \d+", text)]
    assert sum(len(episode.t) for episode in log.episodes) + sum(left_out) == len(rows)


def test_a_stray_quotation_mark_is_named_by_its_line(tmp_path):
    rows = [row_at(t) for t in TIMES]
    rows[7]["note"] = '"slipped a bit'
    with pytest.raises(InputError, match=r"Line 9 of .* stray quotation mark"):
        read_log(write(tmp_path / "a.csv", rows), 0.05)


def test_an_unseen_object_in_the_first_column_is_no_comment(tmp_path):
    rows = [row_at(t) | (dict.fromkeys(UNSEEN, "#N/A") if index % 5 else {}) for index, t in enumerate(TIMES)]
    log = read_log(write(tmp_path / "a.csv", rows, [*COLUMNS[2:], "t"]), 0.05)
    assert (len(log.episodes[0].t), len(log.episodes[0].seen), log.warnings) == (40, 8, [])


@pytest.mark.parametrize("layout", ["by time", "one after the other", "twice, with a clock that starts again"])
def test_a_tracker_and_an_arm_on_separate_rows_are_merged_by_time(tmp_path, layout):
    rows = [row_at(t) | UNSEEN for t in TIMES] + [row_at(t + 0.025) | NO_ROD for t in TIMES]
    if layout != "one after the other":
        rows.sort(key=lambda row: row["t"])
    if "twice" in layout:
        rows += [row | {"note": "again"} | ({"pusher_x": 0.41} if row["pusher_x"] else {}) for row in rows]
    log = read_log(write(tmp_path / "a.csv", rows, COLUMNS[1:]), 0.05)
    assert (len(log.episodes), log.warnings) == (len(rows) // 80, [])
    for episode in log.episodes:
        assert len(episode.seen) == 40
        assert episode.rod[:-1, 1] == pytest.approx(0.05 * episode.t[:-1])


def test_a_pose_from_while_the_arm_was_silent_is_left_out(tmp_path):
    rows = [row_at(t) for t in (*TIMES[:10], *TIMES[30:])] + [row_at(TIMES[20]) | NO_ROD]
    (warning,) = read_log(write(tmp_path / "a.csv", rows), 0.05).warnings
    assert "1 row(s)" in warning and "line 22" in warning


@pytest.mark.parametrize(
    ("heading", "separator", "spell"),
    [
        ("t [ns]", ",", lambda ms: 1_700_000_000 * 10**9 + ms * 10**6),
        ("t", ",", lambda ms: 1_700_000_000 * 10**9 + ms * 10**6),
        ("t", ",", lambda ms: 1_700_000_000_000 + ms),
        ("t (µs)", ",", lambda ms: 1000 * ms),
        ("t [ms]", ",", lambda ms: f'"{ms:,}"'),
        ("t [ms]", "\t", lambda ms: f"{ms:,.1f}"),
        ("t [ms]", ";", lambda ms: f"{ms:,}".replace(",", ".")),
        ("t [ms]", ";", lambda ms: f"{ms:,}".replace(",", "\N{NO-BREAK SPACE}")),
        ("t", ";", lambda ms: f"{ms / 1000:.3f}".replace(".", ",")),
    ],
)
def test_any_way_of_writing_the_time_gives_the_same_seconds(tmp_path, heading, separator, spell):
    mark = "," if separator == ";" else "."
    rows = [{name: str(cell).replace(".", mark) for name, cell in row_at(t).items()} for t in TIMES]
    rows = [row | {"t": spell(round(1000 * t))} for row, t in zip(rows, TIMES, strict=True)]
    log = read_log(write(tmp_path / "a.csv", rows, [heading, *COLUMNS[2:]], separator), 0.05)
    assert log.episodes[0].t == pytest.approx(TIMES, abs=1e-6) and not log.warnings


@pytest.mark.parametrize(("spell", "cause"), [(lambda t: "1.79E+09", "rounded"), (lambda t: 1e9 * t, "nanoseconds")])
def test_a_clock_that_cannot_be_right_is_warned_of_with_its_cause(tmp_path, spell, cause):
    rows = [row_at(t) | {"t": spell(t)} for t in TIMES]
    (warning,) = read_log(write(tmp_path / "a.csv", rows), 0.05).warnings
    assert cause in warning


def test_control_characters_in_a_log_are_not_kept(tmp_path):
    rows = [row_at(t) | {"stop": "\x1b]0;mine\x07"} for t in TIMES]
    (episode,) = read_log(write(tmp_path / "a.csv", rows, [*COLUMNS, "stop"]), 0.05, in_full=True).episodes
    assert episode.stop.reason.isprintable() and "mine" in episode.stop.reason


def test_pushes_with_no_episode_column_give_the_same_belief_and_a_warning(simulate, tmp_path):
    (trial,) = simulate("vlm", episodes=1, steps=30, seed=5)
    steps = np.column_stack([trial.true_pose[:, :2], np.unwrap(trial.true_pose[:, 2]), trial.rod])
    rows = []
    for episode, start in enumerate(range(0, 28, 3)):  # two steps are logged, and the third is lost
        for place in np.linspace(start, start + 2, 41):
            values = [np.interp(place, np.arange(len(steps)), column) for column in steps.T]
            rows.append(dict(zip(COLUMNS, [episode, 0.02 * len(rows), *values, ""], strict=True)))
    named = identify("tblock", write(tmp_path / "a.csv", rows), out=tmp_path / "a")
    unnamed = identify("tblock", write(tmp_path / "b.csv", rows, COLUMNS[1:]), out=tmp_path / "b")
    assert unnamed.pushes == named.pushes > 5
    assert unnamed.belief.sigma == pytest.approx(named.belief.sigma, rel=0.05)
    assert any("`episode` column" in warning for warning in unnamed.warnings)


def with_force(path, *headings):
    rows = [row_at(t) | {"force_x": 2.0, "force_y": -1.0, "force": 2.0} for t in TIMES]
    return read_log(write(path, rows, [*COLUMNS, *headings]), 0.07)


@pytest.mark.parametrize(
    ("unit", "newtons"), [("[mN]", 0.001), ("(kN)", 1000), ("[lbf]", 4.44822), ("[kgf]", 9.80665), ("ozf", 0.278014)]
)
def test_a_force_is_converted_to_newtons(tmp_path, unit, newtons):
    log = with_force(tmp_path / "log.csv", f"force_x {unit}", f"force_y {unit}")
    assert not log.warnings and log.episodes[0].force[0] == pytest.approx([2 * newtons, -newtons], rel=1e-5)


def with_columns(path, **columns):
    return read_log(write(path, [row_at(t) | columns for t in TIMES], [*COLUMNS, *columns]), 0.07)


@pytest.mark.parametrize(
    ("x", "y", "newtons"), [("Fx", "Fy", 1), ("F_x", "F_y", 1), ("ForceX", "ForceY", 1), ("fx[mN]", "fy[mN]", 0.001)]
)
def test_a_force_under_its_usual_short_name_is_read(tmp_path, x, y, newtons):
    log = with_columns(tmp_path / "log.csv", **{x: 2.0, y: -1.0, "Fz": 7.0})
    assert not log.warnings and log.episodes[0].force[0] == pytest.approx([2 * newtons, -newtons])


def test_force_x_and_force_y_come_before_the_short_names(tmp_path):
    log = with_columns(tmp_path / "log.csv", fx=600.0, fy=600.0, force_x=2.0, force_y=-1.0)
    assert not log.warnings and log.episodes[0].force[0] == pytest.approx([2.0, -1.0])


@pytest.mark.parametrize("heading", ["wrench.force.x", "tcp_force_x", "Fx_ee", "Fx[counts]"])
def test_a_force_that_is_not_read_is_named(tmp_path, heading):
    log = with_columns(tmp_path / "log.csv", **{heading: 2.0, "reinforced": 1})
    (warning,) = log.warnings
    assert log.episodes[0].force is None and heading in warning


@pytest.mark.parametrize("heading", ["force [counts]", "force_x (V)", "force [mm]"])
def test_a_force_in_an_unknown_unit_is_named_and_not_used(tmp_path, heading):
    log = with_force(tmp_path / "log.csv", heading)
    (warning,) = log.warnings
    assert log.episodes[0].force is None and heading in warning and "newtons" in warning


def test_a_folder_in_place_of_a_log_is_answered_with_the_logs_to_give(tmp_path):
    with pytest.raises(InputError, match=re.escape(f"{tmp_path}/trial-*.csv")):
        identify("tblock", tmp_path)
