"""The arm's side with several objects, from the look to the withdrawal, in a cell without physics."""

import threading
from contextlib import ExitStack

import numpy as np
import pytest
import shapely
from made_up_cell import MadeUpPolicy, block, made_up_cell

from phys2real import ArmState, InputError
from phys2real.core.logs.reading import read_log
from phys2real.core.stops import Stop
from phys2real.hardware.messages import PolicyReply, Preflight, RunTrial, Withdraw
from phys2real.hardware.preflight import preflight
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.trial import TrialRunner
from phys2real.hardware.withdrawal import Withdrawal
from phys2real.task.settings import Tolerances

OBJECTS = {"box": block(), "near": block(), "=far": block(), "tall": block(height=0.08)}
POSES = {"box": (0.5, 0.0, 0.0), "near": (0.5, 0.1, 0.0), "=far": (0.5, -0.5, 0.0), "tall": (0.4, -0.06, 0.0)}
LANDING = (0.5, -0.055)
GOAL = (0.5, 0.02, 0.0)


@pytest.fixture
def lay(cell, free_port):
    """Sets the table. The pusher starts above its landing."""
    with ExitStack() as stack:

        def lay(tip=(*LANDING, 0.06), cell=cell):
            return stack.enter_context(made_up_cell(cell, OBJECTS, POSES, tip, free_port))

        yield lay


@pytest.fixture
def push(tmp_path):
    def run(server, answer=lambda status: None, seconds=1.0, **more):
        assert preflight(server, Preflight(0.1, "box", LANDING, absent=tuple(server.missing))).failure is None
        request = RunTrial(
            DeploymentFolder(tmp_path), 1, (GOAL,), seconds, 0.1, Tolerances(), pushed="box", landing=LANDING, **more
        )
        return TrialRunner(server, request, MadeUpPolicy(answer), []).run()

    return run


def towards(x, y):
    return lambda status: PolicyReply((x, y))


def when_pushing(act):
    return lambda status: act() if status.phase == "pushing" else None


def test_a_trial_lifts_over_a_tall_neighbour_ends_as_soon_as_asked_and_logs_every_object(lay, push, tmp_path):
    server, table = lay(tip=(0.34, -0.06, 0.003))
    trial = push(server, towards(0.5, -0.02), seconds=5.0, settle_seconds=0.2)
    assert (trial.stop, trial.success) == ("settled", True) and trial.duration < 0.8
    path = np.array(table.arm.path)
    is_over = shapely.dwithin(table.footprint("tall"), shapely.points(path[:, :2]), 0.01)
    assert is_over.any() and path[is_over, 2].min() >= 0.12 - 1e-9
    others = {name: pose for name, pose in POSES.items() if name != "box"}
    assert trial.others == {name: pytest.approx(pose) for name, pose in others.items()}
    (episode,) = read_log(DeploymentFolder(tmp_path).log(1), size=0.06).episodes
    logged = {track.name: tuple(track.pose[-1]) for track in episode.objects}
    assert logged == {name: pytest.approx(pose, abs=1e-5) for name, pose in table.poses.items()}


def test_a_wild_policy_cannot_drive_the_pusher_into_a_neighbour_even_a_hidden_one(lay, push):
    server, table = lay()

    def at_the_neighbour(status):
        table.unseen.add("tall")
        assert status.others["tall"] == pytest.approx(POSES["tall"])
        return PolicyReply(POSES["tall"][:2])

    assert push(server, at_the_neighbour, seconds=2.5).stop == "time_limit"
    gap = table.footprint("tall").distance(shapely.Point(table.arm.tip[:2])) - server.cell.pusher.radius
    assert (gap, tuple(table.poses["tall"])) == (pytest.approx(0.003, abs=1e-4), POSES["tall"])


def test_the_pushed_object_is_stopped_at_a_hidden_neighbour(lay, push):
    server, table = lay()
    trial = push(server, lambda status: table.unseen.add("near") or PolicyReply((0.5, 0.2)))
    assert (trial.stop, trial.stopped_by) == ("other_moved", "near")
    assert table.poses["box"][1] == pytest.approx(0.1 - 0.06 + 0.005, abs=0.002)


@pytest.mark.parametrize(("may_touch", "shift"), [(("tall",), 0.03), (("near",), 0.0)])
def test_only_a_neighbour_that_is_named_may_be_nudged(lay, push, may_touch, shift):
    server, table = lay()
    assert push(server, towards(0.41, -0.055), seconds=1.3, may_touch=may_touch).stop == "time_limit"
    assert POSES["tall"][0] - table.poses["tall"][0] == pytest.approx(shift, abs=0.002)


def test_a_neighbour_is_not_nudged_off_the_table(lay, push, cell):
    server, table = lay(cell=cell.with_table([(0.36, -0.7), (0.9, -0.7), (0.9, 0.7), (0.36, 0.7)]))
    trial = push(server, towards(0.3, -0.055), seconds=2.0, may_touch=("tall",))
    assert (trial.stop, trial.stopped_by) == ("edge", "tall") and table.poses["tall"][0] > 0.375


@pytest.mark.parametrize(
    ("event", "stop", "seconds"),
    [
        (lambda table: table.poses["=far"].put(0, 0.512), "other_moved", 0.12),
        (lambda table: table.poses["=far"].put(2, 0.5), "other_moved", 0.12),
        (lambda table: table.lifted.add("=far"), "other_moved", 0.32),
        (lambda table: table.unseen.add("=far"), "other_missing", 2.02),
    ],
    ids=["slid", "turned", "lifted", "taken"],
)
def test_a_neighbour_that_moves_or_goes_ends_the_trial_by_name(lay, push, event, stop, seconds):
    server, table = lay()
    trial = push(server, when_pushing(lambda: event(table)), seconds=3.0)
    assert (trial.stop, trial.stopped_by, trial.success) == (stop, "=far", False)
    assert "'=far'" in trial.detail and trial.duration == pytest.approx(seconds, abs=0.02)
    assert not table.arm.is_in_control


def test_noise_a_glitch_and_a_yaw_that_looks_the_same_are_no_move(lay, push):
    server, table = lay()
    random = np.random.default_rng(0)

    def shake(status):
        glitch = 0.05 * (0.3 < status.time < 0.35)
        table.poses["=far"][:] = random.normal(POSES["=far"], (0.002, 0.002, 0.03)) + np.array([glitch, 0, 0])
        table.poses["near"][2] = np.pi / 2

    assert push(server, shake).stop == "time_limit"


def test_even_a_neighbour_that_may_be_nudged_must_lie_still_until_the_pusher_is_down(lay, push):
    server, table = lay()
    trial = push(server, lambda status: table.poses["tall"].put(0, 0.47), may_touch=("tall",))
    assert (trial.stop, trial.stopped_by) == ("other_moved", "tall") and table.arm.tip[2] > 0.05


def test_a_look_tells_hidden_from_missing_and_stepping_aside_settles_it(lay):
    server, table = lay()
    with pytest.raises(InputError, match="pre-flight"):
        Withdrawal(server, Withdraw(), MadeUpPolicy(), []).run()
    assert preflight(server, None).poses == {name: pytest.approx(pose) for name, pose in POSES.items()}
    table.unseen |= {"near", "=far"}
    table.clock += 3600.0
    look = preflight(server, None)
    assert (look.failure, look.hidden, set(look.missing)) == (None, {"near"}, {"=far"})
    assert look.poses.keys() == {"box", "near", "tall"}

    assert Withdrawal(server, Withdraw(aside=True), MadeUpPolicy(), []).run() is None
    look = preflight(server, None)
    assert (look.hidden, set(look.missing)) == (set(), {"near", "=far"})
    assert Withdrawal(server, Withdraw(aside=True), MadeUpPolicy(), []).run() is None
    assert (table.arm.starts, table.arm.is_in_control) == (1, False)


def test_no_trial_starts_while_a_marker_is_lost_unless_its_object_is_known_to_be_absent(lay, push):
    server, table = lay()
    table.unseen.add("=far")
    assert "does not see '=far'" in preflight(server, Preflight(0.1, "box")).failure.detail
    assert "no object 'mug'" in preflight(server, Preflight(0.1, "mug")).failure.detail
    trial = push(server, when_pushing(table.unseen.clear))
    assert (trial.stop, trial.stopped_by) == ("other_moved", "=far")


def test_a_withdrawal_backs_off_before_it_rises_and_a_stop_cuts_it_short(lay):
    server, table = lay(tip=(0.5, -0.04, 0.003))
    preflight(server, None)
    stop = Stop("interrupted", "")
    halfway = MadeUpPolicy(lambda status: PolicyReply(stop=stop) if status.height > 0.05 else None)
    assert Withdrawal(server, Withdraw(), halfway, []).run() is stop
    assert 0.05 < table.arm.tip[2] < 0.06 and not table.arm.is_in_control
    assert Withdrawal(server, Withdraw(), MadeUpPolicy(), []).run() is None
    assert table.arm.tip == pytest.approx((0.5, -0.048, 0.12), abs=0.001)
    assert max(y for _, y, z in table.arm.path if z > 0.0031) < -0.046


def test_a_withdrawal_backs_off_from_where_the_runs_correction_puts_the_object(lay, push):
    server, table = lay()
    truly_nearer = (0.0, 0.012, 0.0, 0.0, 0.0)
    assert push(server, towards(0.5, -0.052), correction=truly_nearer).stop == "time_limit"
    touching = table.arm.tip
    assert Withdrawal(server, Withdraw(), MadeUpPolicy(), []).run() is None
    assert touching[1] == pytest.approx(-0.052, abs=0.001) and table.arm.tip[1] < touching[1] - 0.004


def test_the_time_spent_planning_at_rest_is_no_stalled_loop(lay, push, monkeypatch):
    server, table = lay(tip=(0.34, -0.06, 0.003))

    def slow_reach(*arguments):
        table.clock += 0.2
        return 0.0, 1.0

    monkeypatch.setattr("phys2real.hardware.franka.arm.Franka.reach", slow_reach)
    assert push(server, seconds=0.1).stop == "time_limit"
    assert Withdrawal(server, Withdraw(aside=True), MadeUpPolicy(), []).run() is None


@pytest.mark.parametrize("reading", [(0.0, 0.0, 0.0), (0.5, np.nan, 0.003)])
def test_a_wrong_reading_stops_the_arm_and_is_never_sent_back_as_a_command(lay, push, reading):
    server, table = lay()

    def misread():
        table.arm.read = lambda: ArmState(tip=reading)

    assert push(server, when_pushing(misread)).stop == "target_to_arm"
    assert np.linalg.norm(np.diff(table.arm.path, axis=0), axis=1).max() < 0.001


def test_a_blocked_arm_that_senses_no_force_does_not_keep_pressing_after_the_stop(lay, push):
    server, table = lay()

    def block_it(status):
        if status.phase == "pushing":
            table.arm.read = lambda: ArmState(tip=(*LANDING, 0.003))
        return PolicyReply((0.6, LANDING[1]))

    assert push(server, block_it).stop == "target_to_arm"
    assert max(x for x, _, _ in table.arm.path) > 0.515 and table.arm.tip[:2] == pytest.approx(LANDING)


def fails(*arguments):
    raise OSError("the bus is down")


def hangs(*arguments):
    threading.Event().wait()


@pytest.mark.parametrize("method", ["read", "command", "start", "stop", "finish"])
@pytest.mark.parametrize(("fault", "words"), [(fails, "the bus is down"), (hangs, "hung")])
def test_a_driver_that_raises_or_hangs_ends_the_trial_with_control_released(
    lay, push, tmp_path, monkeypatch, method, fault, words
):
    server, table = lay()

    def break_driver(*status):
        for limit in ("TICK_CALL_SECONDS", "OTHER_CALL_SECONDS"):
            monkeypatch.setattr(f"phys2real.hardware.watchdog.{limit}", 0.3)
        setattr(table.arm, method, fault)

    if method == "start":
        break_driver()
    trial = push(server, break_driver, seconds=0.05)
    assert trial.stop == "arm_error" and words in trial.detail and f"in {method}" in trial.detail
    assert DeploymentFolder(tmp_path).trials() == [trial]
    assert not table.arm.is_in_control


def test_a_clock_that_stands_still_fails_a_look_instead_of_hanging_it(lay, monkeypatch):
    server, table = lay()
    monkeypatch.setattr(table, "send", lambda seconds: None)
    assert "stands still" in preflight(server, None).failure.detail


def test_no_withdrawal_swings_the_elbow_into_a_tall_object_near_the_base(cell, free_port):
    objects, poses = {"box": block(), "vase": block(height=0.4)}, {"box": (0.5, 0.0, 0.0), "vase": (0.1, 0.2, 0.0)}
    with made_up_cell(cell, objects, poses, (*LANDING, 0.003), free_port) as (server, table):
        preflight(server, None)
        assert "elbow" in Withdrawal(server, Withdraw(aside=True), MadeUpPolicy(), []).run().detail
        assert table.arm.starts == 0
