"""The conformance test, on a sound driver and on drivers with the mistakes that authors make."""

import io
import json
import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from made_up_cell import MadeUpArm, MadeUpPolicy, block, made_up_cell

from phys2real import Arm, ArmState, Box, InputError, Obstacle
from phys2real.commands.main import main
from phys2real.hardware.arm import reach_of, sweeps_of
from phys2real.hardware.cell import read_cell
from phys2real.hardware.conformance import ConformanceTest
from phys2real.hardware.messages import PolicyReply

START = (0.5, 0.0, 0.1)


class Sound(MadeUpArm):
    """At each reading, its motors have moved it towards the target by up to `step`: at 1 m/s."""

    step = 0.005

    def __init__(self, tip):
        super().__init__(tip)
        self.target = self.tip

    def read(self):
        way = self.target - self.tip
        self.tip = self.tip + way * min(self.step / (math.hypot(*way) or 1.0), 1.0)
        self.path.append(self.tip)
        return ArmState(tip=self.tip)

    def command(self, tip, rotation, velocity):
        self.target = tip

    def stop(self):
        self.target = self.tip
        self.is_in_control = False

    def finish(self):
        pass


def commanding(wrong):
    return {"command": lambda self, tip, rotation, velocity: Sound.command(self, wrong(tip), rotation, velocity)}


def reading(wrong):
    return {"read": lambda self: replace(state := Sound.read(self), **wrong(state))}


def creeps(self):
    self.target = self.tip - (0, 0, 1e-4)
    return Sound.read(self)


def integrates(self):
    self.target = self.target + 0.005 * getattr(self, "velocity", 0.0)
    return Sound.read(self)


def waits(self, tip, rotation, velocity):
    """It is slow only once the moves are over, which keeps the test short."""
    self.has_moved = getattr(self, "has_moved", False) or tip[1] > 0.01
    began = time.perf_counter()
    while self.has_moved and not velocity.any() and tip[1] == 0 and time.perf_counter() < began + 0.006:
        pass
    self.target = tip


def homes(self):
    self.is_in_control, self.target = True, np.zeros(3)


def runs_on(self):
    self.is_in_control, self.target = False, self.tip + np.array([0, 0, 0.02])


def starts_once(self):
    self.is_in_control = not self.starts
    self.starts += 1


def fails(*arguments):
    raise OSError("the bus is down")


BROKEN = {
    "reads millimetres": ("read", reading(lambda state: {"tip": 1000 * state.tip})),
    "reads NaN": ("read", reading(lambda state: {"tip": (0.5, math.nan, 0.1)})),
    "has a mirrored frame": ("read", reading(lambda state: {"orientation": np.diag([1.0, 1.0, -1.0])})),
    "points up": ("read", reading(lambda state: {"orientation": np.eye(3)})),
    "sinks at rest": ("rest", {"read": creeps}),
    "is always in control": ("rest", {"is_in_control": True}),
    "counts milliseconds": ("clock", reading(lambda state: {"time": 1000 * state.time})),
    "has a frozen clock": ("clock", reading(lambda state: {"time": 1.0})),
    "has a body in the tip's frame": ("body", {"body": lambda self, state: [Box((0, 0, 0.2), (0.1, 0.1, 0.1))]}),
    "has a body around the tip": ("body", {"body": lambda self, state: [Box(state.tip, (0.1, 0.1, 0.5))]}),
    "goes home at start": ("start", {"start": homes}),
    "never takes control": ("start", {"start": lambda self: None}),
    "commands the flange": ("follow", commanding(lambda tip: tip - (0, 0, 0.12))),
    "commands millimetres": ("follow", commanding(lambda tip: 1000 * tip)),
    "swaps the sign of y": ("follow", commanding(lambda tip: tip * (1, -1, 1))),
    "ignores z": ("follow", commanding(lambda tip: np.append(tip[:2], START[2]))),
    "is sluggish": ("follow", {"step": 0.00006}),
    "raises in command": ("follow", {"command": fails}),
    "waits in command": ("timing", {"command": waits}),
    "integrates the velocity": (
        "hold",
        {
            "read": integrates,
            "command": lambda self, tip, _, velocity: vars(self).update(target=tip, velocity=velocity),
        },
    ),
    "claims to tilt": ("tilt", {"can_tilt": True}),
    "runs on after stop": ("stop", {"stop": runs_on}),
    "starts only once": ("restart", {"start": starts_once}),
    "raises in close": ("close", {"close": fails}),
}
"""For each mistake: the clause that must catch it, and what it changes in `Sound`."""


@pytest.fixture
def conform(cell, free_port):
    def run(changes, may_move=True, tip=START, cell=cell):
        driver = type("Driver", (Sound,), changes)
        with made_up_cell(cell, {"box": block()}, {"box": (-1, 1, 0)}, tip, free_port, driver) as (server, table):
            return ConformanceTest(server, MadeUpPolicy(lambda _: PolicyReply()), []).run(may_move), table.arm

    return run


def test_a_sound_driver_passes_and_moves_by_15_mm_at_most_and_never_down(conform):
    outcome, arm = conform({})
    assert (outcome.failure, outcome.warnings, outcome.checks[-1].name) == (None, {"force"}, "close")
    offsets = np.array(arm.path) - START
    assert offsets.max(axis=0) == pytest.approx(0.015) and offsets.min() > -1e-9
    assert not arm.is_in_control


@pytest.mark.parametrize(("clause", "changes"), BROKEN.values(), ids=BROKEN)
def test_a_broken_driver_fails_its_clause_and_is_stopped_within_4_cm(conform, clause, changes):
    outcome, arm = conform(changes)
    assert outcome.failure is outcome.checks[-1] and outcome.failure.name == clause
    assert "\n" not in outcome.failure.detail
    assert np.linalg.norm(np.array(arm.path) - START, axis=1).max() < 0.04
    assert arm.is_in_control == changes.get("is_in_control", False)
    if clause in ("start", "follow"):
        assert arm.target == pytest.approx(arm.tip)


@pytest.mark.parametrize("start", [Arm.start, lambda self: None], ids=["default start", "own start"])
@pytest.mark.parametrize("stop", [Arm.stop, lambda self: None], ids=["default stop", "own stop"])
def test_a_driver_need_not_say_whether_it_is_in_control(conform, start, stop):
    outcome, _ = conform({"is_in_control": Arm.is_in_control, "start": start, "stop": stop})
    assert (outcome.failure, outcome.checks[-1].name) == (None, "close")


def test_a_driver_that_reads_millimetres_is_told_the_unit(conform):
    outcome, _ = conform(BROKEN["reads millimetres"][1])
    assert "millimetres" in outcome.failure.detail and "jog" not in outcome.failure.detail


def test_the_cell_file_in_the_manual_is_the_examples(checkout, tmp_path):
    _, after = (checkout / "docs/extending.md").read_text().split("gantry.toml):\n\n```toml\n")
    (tmp_path / "cell.toml").write_text(after.partition("```")[0])
    assert read_cell(tmp_path / "cell.toml") == read_cell(checkout / "examples/gantry.toml")


def test_nothing_moves_unless_it_may_nor_near_the_table_or_an_obstacle(conform, cell):
    post = Obstacle(polygon=[(0.55, 0.0), (0.6, 0.0), (0.6, 0.05)], height=0.1)
    for more in ({"may_move": False}, {"tip": (0.5, 0.0, 0.05)}, {"cell": cell.with_obstacles([post])}):
        outcome, arm = conform({}, **more)
        assert (outcome.failure is None, arm.starts) == ("may_move" in more, 0)
        assert np.ptp(arm.path, axis=0).max() == 0


BENCH = """
import threading
from pathlib import Path
from phys2real import Arm, ArmState

class Bench(Arm):
    def __init__(self, cell, fails="", hangs=""):
        self.fails, self.hangs = fails, hangs
        self.called("factory")

    def called(self, name):
        with Path("calls.txt").open("a") as calls:
            print(name, file=calls)
        if name == self.fails:
            raise OSError("the bus is down")
        if name == self.hangs:
            threading.Event().wait()

    def connect(self, address, is_simulated):
        self.called("connect")

    def read(self):
        self.called("read")
        return ArmState(tip=(0.5, 0.0, 0.1))

    def command(self, tip, rotation, velocity):
        self.called("command")

    def start(self):
        self.called("start")

    def close(self):
        self.called("close")

    def reach(self, lowest, highest):
        self.called("reach")
        return 0.0, 1.0
"""


@pytest.fixture
def bench(own_module, checkout):
    """Writes cell.toml for an arm that exists only as a driver, with these options. It opens no socket."""
    own_module("bench", BENCH)

    def write(options=""):
        text = (checkout / "examples/gantry.toml").read_text().replace("examples.gantry:Gantry", "bench:Bench")
        Path("cell.toml").write_text(text.replace("timeout = 0.1", options))
        return Path("cell.toml")

    return write


def calls():
    return Path("calls.txt").read_text().split()


@pytest.mark.slow
def test_a_real_arm_is_only_read_until_it_is_armed(bench, monkeypatch, capfd):
    bench()
    monkeypatch.setattr("sys.stdin", io.StringIO("yes\n"))
    assert main(["check-arm", "--robot", "bench"]) == 2
    printed = capfd.readouterr().err
    assert "(0.500, 0.000), 10.0 cm above" in printed and "not armed" in printed
    assert set(calls()) - {"close"} == {"factory", "connect", "read", "reach"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ('fails = "connect"', 1, "failed in connect, at bench.py"),
        ('fails = "close"', 0, "did not close cleanly. The arm's driver failed in close"),
        pytest.param('fails = "factory"', 2, "bench:Bench failed", marks=pytest.mark.long),
        pytest.param('fails = "read"', 1, "failed in read", marks=pytest.mark.long),
        pytest.param('hangs = "connect"', 1, "hung in connect", marks=pytest.mark.long),
        pytest.param('hangs = "read"', 1, "hung in read", marks=pytest.mark.long),
        pytest.param('hangs = "close"', 0, "hung in close", marks=pytest.mark.long),
    ],
)
def test_a_driver_that_fails_as_the_connection_opens_or_closes_gets_one_line(bench, capfd, options, status, words):
    bench(options)
    assert main(["check-arm", "--robot", "bench", "--dry-run", "--json"]) == status
    printed = capfd.readouterr()
    (line,) = printed.err.splitlines()
    assert words in line and "start" not in calls()
    assert calls().count("close") == ("close" in options or "read" in options)
    assert status or json.loads(printed.out)["ok"]


@pytest.mark.parametrize("call", ["factory", "reach"])
@pytest.mark.parametrize(("fault", "words"), [("fails", r"bus is down \(line \d+ of bench.py\)"), ("hangs", "hung")])
def test_a_driver_that_fails_when_it_is_asked_for_its_reach_is_an_input_error(bench, monkeypatch, call, fault, words):
    cell = read_cell(bench(f'{fault} = "{call}"'))
    monkeypatch.setattr("phys2real.hardware.arm.ANSWER_SECONDS", 0.1 if fault == "hangs" else 30.0)
    with pytest.raises(InputError, match=words):
        reach_of(cell, 0.0, 0.1)


def test_a_flag_is_not_taken_for_a_fault():
    with pytest.raises(TypeError, match="Stop or None"):
        ArmState(tip=START, fault=False)


def test_a_driver_is_made_once_however_many_questions_a_plan_puts_to_it(bench):
    cell = read_cell(bench())
    post = Obstacle(polygon=[(0.55, 0.0), (0.6, 0.0), (0.6, 0.05)], height=0.1)
    assert reach_of(cell, 0.0, 0.1) == reach_of(cell.with_obstacles([post]), 0.0, 0.2) == (0.0, 1.0)
    assert calls() == ["factory", "reach", "reach"]


def test_a_drivers_options_keep_their_letter_case(bench):
    assert read_cell(bench("useTCP = true, axes = { X = 1, x = 2 }")).arm.options == {
        "useTCP": True,
        "axes": {"X": 1, "x": 2},
    }


def test_a_workspace_around_the_origin_is_refused_and_not_cut_in_half(bench):
    path = bench()
    path.write_text(path.read_text().replace("0.25,", "-0.8,"))
    with pytest.raises(InputError, match="positive x"):
        read_cell(path)


def test_an_arm_that_declares_no_sweeps_may_have_links_anywhere_above_its_flange(bench):
    (sweep,) = sweeps_of(read_cell(bench()))
    assert (sweep.lowest, sweep.radius) == (pytest.approx(0.15), math.inf)
