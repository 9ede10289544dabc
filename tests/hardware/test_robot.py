"""`phys2real.connect` as a script uses it, judged by the simulator's truth. Most tests share one connection."""

import io
import json
import math
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trimesh

import phys2real
from phys2real import Controller, InputError, Phys2RealError, Region
from phys2real.commands.main import main
from phys2real.control.routing.planner import NoRouteError
from phys2real.hardware.arming import Operator
from phys2real.hardware.cell import EXAMPLE_CELL
from phys2real.hardware.records import DeploymentFolder
from phys2real.objects.model import ASSETS
from phys2real.viewer.replays import read_replays

pytestmark = pytest.mark.slow

LETTERS = ASSETS / "letters"
STARTS = {"T": (0.47, 0.1, 0.0), "I": (0.5, -0.15, 0.0)}
TABLE = {LETTERS / name: pose for name, pose in STARTS.items()}
NEAR_GOAL = (0.51, 0.1, 0.0)
FAR_GOAL = (0.6, 0.1, 0.0)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def connection(tmp_path_factory):
    with phys2real.connect("sim", on_table=TABLE, out=tmp_path_factory.mktemp("robot") / "logs") as robot:
        yield robot


@pytest.fixture
def robot(connection):
    """The shared robot, with both objects at their starts."""
    for name, pose in STARTS.items():
        connection.simulator.move(name, pose)
    return connection


def assert_at_rest(robot):
    """The arm stays where it is while time passes, and nobody takes control of it."""
    before = robot.simulator.truth()
    robot.session.arm.look()
    after = robot.simulator.truth()
    assert after.clock > before.clock + 0.2 and after.motions == before.motions
    assert math.dist(before.tip, after.tip) < 0.001


def assert_near(pose, goal):
    assert math.dist(pose[:2], goal[:2]) <= 0.02 and abs(math.remainder(pose[2] - goal[2], math.tau)) <= 0.1


def test_a_push_changes_the_table_for_later_calls_and_leaves_logs_that_the_commands_read(robot, capfd):
    objects = robot.look()
    assert [obj.name for obj in objects] == ["T", "I"]
    assert_near(objects[0].pose, STARTS["T"])
    assert objects[0].height == 0.03 and len(objects[1].outline) == 4

    result = robot.push(objects[0], goal=NEAR_GOAL)
    truth = robot.simulator.truth()
    assert result.success and result.objects["T"].at_goal and result.objects["I"].at_goal is None
    assert_near(truth.poses["T"], NEAR_GOAL)
    assert not truth.objects["I"].was_pushed and truth.tip[2] > 0.06
    assert_at_rest(robot)

    again = robot.look()
    assert {obj: obj.name for obj in objects}[again[0]] == "T"
    assert again[0].pose == pytest.approx(truth.poses["T"], abs=0.005)
    repeated = robot.arrange({again[0]: NEAR_GOAL[:2], "I": Region([(0.4, -0.3), (0.6, -0.3), (0.6, 0), (0.4, 0)])})
    assert robot.dry_run({"T": NEAR_GOAL[:2]}) is None
    assert repeated.success and not repeated.moves and robot.simulator.truth().motions == truth.motions

    assert "succeeded in arranging T and I in the simulated cell" in robot.report.read_text()
    assert read_replays(robot.folder).trials
    capfd.readouterr()
    log = DeploymentFolder(robot.folder).log(result.moves[0].number)
    assert main(["identify", str(LETTERS / "T"), str(log), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["pushes"] >= 1
    assert main(["diagnose", "any", str(robot.folder), "--name", "T", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["attempts"] >= 1


@pytest.mark.parametrize(
    ("goals", "complaint"),
    [
        ({"T": (0.5, 0.0, 0.0), "I": (0.52, 0.0, 0.0)}, "goals of T and I overlap"),
        ({"mug": NEAR_GOAL}, "'mug' is not on the table. The table holds T and I"),
        ({"T": (500, 100, 0)}, "goal of T is unreachable.*metres"),
        ({"T": "there"}, "a pose .*, a position .* or a Region"),
        ({"T": (0.5, 0.0, 90)}, "radians"),
        ({"T": (0.5, math.nan, 0.0)}, "goal of T"),
        ({0: NEAR_GOAL}, "0 is not an object"),
        ({}, "one or more objects"),
        ([NEAR_GOAL], "Give a dict"),
    ],
)
def test_bad_goals_are_refused_and_nothing_moves(robot, goals, complaint):
    robot.look()
    motions = robot.simulator.truth().motions
    with pytest.raises(InputError, match=complaint):
        robot.arrange(goals)
    assert robot.simulator.truth().motions == motions


def test_an_object_that_was_taken_away_between_calls_is_refused_until_it_is_back(robot):
    _, bar = robot.look()
    robot.simulator.move("I", None)
    motions = robot.simulator.truth().motions
    with pytest.raises(InputError, match="'I' is not on the table"):
        robot.push(bar, goal=(0.55, -0.15, 0.0))
    assert robot.simulator.truth().motions == motions
    with pytest.raises(InputError, match="metres"):
        robot.simulator.move("I", (600, -200, 1.0))
    robot.simulator.move("I", (0.6, -0.2, 1.0))
    assert_near({obj: obj.pose for obj in robot.look()}[bar], (0.6, -0.2, 1.0))


@pytest.mark.parametrize(
    ("name", "stop"), [("T", "untracked"), pytest.param("I", "other_missing", marks=pytest.mark.long)]
)
def test_an_object_that_is_taken_away_in_mid_task_ends_it_with_the_arm_at_rest(robot, name, stop):
    robot.look()
    robot.simulator.move(name, None, after=0.5)
    with pytest.raises(Phys2RealError, match=f"{name} was taken away"):
        robot.push("T", goal=(0.55, 0.25, 0.0))
    assert_at_rest(robot)
    record = DeploymentFolder(robot.folder).arrangements()[-1]
    assert (record.success, record.stop, record.objects[name].end) == (False, stop, None)


def test_the_operator_arms_once_and_again_after_a_stop(robot, monkeypatch):
    robot.look()
    monkeypatch.setattr(robot.session, "operator", Operator())
    monkeypatch.setattr(robot.session, "deployment", robot.session.deployment.model_copy(update={"seconds": 0.1}))
    monkeypatch.setattr("phys2real.hardware.arming.at_terminal", lambda: True)
    monkeypatch.setattr("sys.stdin", answers := io.StringIO("end\nmove\nend\nunread\n"))
    motions = robot.simulator.truth().motions
    with pytest.raises(InputError, match="not armed"):
        robot.push("T", goal=NEAR_GOAL)
    assert robot.simulator.truth().motions == motions

    first = robot.push("T", goal=NEAR_GOAL)
    assert first.stop == "time_limit" and first.moves[0].duration == pytest.approx(0.1, abs=0.02)
    robot.simulator.move("I", (0.5, -0.2, 0.0), after=0.2)
    stopped = robot.push("T", goal=NEAR_GOAL)
    assert (stopped.success, stopped.stop, len(stopped.moves)) == (False, "other_moved", 1)
    assert answers.readline() == "unread\n"
    motions = robot.simulator.truth().motions
    robot.look()
    with pytest.raises(InputError, match="not armed"):
        robot.push("T", goal=NEAR_GOAL)
    assert robot.simulator.truth().motions == motions


@pytest.mark.long
def test_a_move_that_loses_its_route_is_planned_anew_without_a_safety_stop(robot, monkeypatch):
    failures, step = [NoRouteError("No route.")], Controller.step

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return step(*arguments)

    monkeypatch.setattr(Controller, "step", failing_once)
    monkeypatch.setattr(robot.session, "operator", Operator())
    robot.look()
    monkeypatch.setattr("sys.stdin", io.StringIO("move\n"))
    result = robot.push("T", goal=NEAR_GOAL)
    assert result.success and [move.success for move in result.moves][:2] == [False, True]


def test_only_the_main_thread_may_call(robot):
    with ThreadPoolExecutor(1) as pool:
        for call in (robot.look, robot.close):
            with pytest.raises(InputError, match="main thread"):
                pool.submit(call).result()


def once_it_has_moved(monkeypatch, interrupt):
    def show(self, status):
        if math.dist(status.pose[:2], STARTS["T"][:2]) > 0.02:
            interrupt()

    monkeypatch.setattr("phys2real.hardware.terminal_view.TerminalView.show", show)


@pytest.mark.long
def test_an_exception_in_mid_push_is_named_and_leaves_no_stale_pose(monkeypatch):
    once_it_has_moved(monkeypatch, sys.exit)
    with pytest.raises(SystemExit), phys2real.connect("sim", on_table=TABLE, out="logs") as robot:
        robot.push("T", goal=FAR_GOAL)
    (record,) = DeploymentFolder(Path("logs")).arrangements()
    outcome = record.objects["T"]
    assert (record.stop, record.detail, outcome.end) == ("policy_dead", "The script raised SystemExit().", None)
    assert math.dist(outcome.true_end[:2], outcome.start[:2]) > 0.01
    assert outcome.position_error == pytest.approx(math.dist(outcome.true_end[:2], FAR_GOAL[:2]), abs=1e-3)


def test_ctrl_c_stops_the_arm_keeps_the_logs_and_closes_the_connection(monkeypatch, whole_log):
    once_it_has_moved(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    robot = phys2real.connect("sim", on_table=TABLE, out="logs")
    with pytest.raises(KeyboardInterrupt):
        robot.push("T", goal=FAR_GOAL)
    assert robot.session.arm.process.poll() == 0
    (record,) = DeploymentFolder(Path("logs")).arrangements()
    outcome = record.objects["T"]
    assert record.stop == "interrupted"
    assert math.dist(outcome.end[:2], outcome.true_end[:2]) < 0.01 < math.dist(outcome.end[:2], outcome.start[:2])
    assert whole_log(Path("logs/trial-001.csv"))["stop"][-1] == "interrupted"
    assert "0 of 1 attempt succeeded" in robot.report.read_text()
    for call in (robot.look, lambda: robot.push("T", goal=NEAR_GOAL)):
        with pytest.raises(Phys2RealError, match="connection to the robot is closed"):
            call()


@pytest.mark.parametrize(
    ("failure", "complaint"),
    [
        ("raise OSError('no cable')", "driver failed in command.*no cable"),
        pytest.param("threading.Event().wait()", "driver hung in command", marks=pytest.mark.long),
    ],
)
def test_a_driver_that_raises_or_hangs_ends_the_script_with_the_arm_at_rest(own_module, checkout, failure, complaint):
    source = f"""
        import threading
        from examples.gantry import Gantry

        class Failing(Gantry):
            commands = 0

            def command(self, *arguments):
                self.commands += 1
                if self.commands > 100:
                    {failure}
                super().command(*arguments)
    """
    own_module("mine", source)
    Path("examples").symlink_to(checkout / "examples")
    cell = (checkout / "examples/gantry.toml").read_text()
    Path("cell.toml").write_text(cell.replace("examples.gantry:Gantry", "mine:Failing"))
    with pytest.raises(ZeroDivisionError), phys2real.connect("sim", cell="cell.toml", on_table=TABLE) as robot:
        with pytest.raises(Phys2RealError, match=complaint):
            robot.push("T", goal=NEAR_GOAL)
        assert robot.simulator.truth().moved_at > 0
        assert_at_rest(robot)
        raise ZeroDivisionError
    assert robot.session.arm.process.poll() == 0
    assert "arm_error" in robot.report.read_text()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "simulated table is empty"),
        ({"on_table": {"hammer": (500, 0, 0)}}, "in metres"),
        ({"on_table": {"hammer": (0.5, 0, 90)}}, "in radians"),
        ({"on_table": {"hammer": (0.5, 0, 0), "tblock": (0.5, 0, 0)}}, "would overlap"),
        ({"on_table": {"objects/none": (0.5, 0, 0)}}, "objects/none"),
        ({"on_table": ["hammer"]}, "on_table"),
        ({"on_table": TABLE, "objects": ["hammer"]}, "hammer is in objects, but not in on_table"),
        ({"on_table": TABLE, "priors": {"mug": "prior.json"}}, "prior for 'mug'"),
        ({"on_table": TABLE, "cell": EXAMPLE_CELL, "pusher": "foot"}, "pusher is not the foot"),
        ({"on_table": TABLE, "colour": "red"}, "colour"),
    ],
)
def test_a_bad_connection_is_refused_and_leaves_no_folder(options, complaint):
    with pytest.raises(InputError, match=complaint):
        phys2real.connect("sim", **options)
    assert not list(Path().iterdir())


@pytest.mark.long
def test_deploy_arranges_the_objects_of_a_task_in_each_trial(capfd):
    listed = f'[[objects]]\nobject = "{LETTERS / "T"}"\nstart = {list(STARTS["T"])}\ngoal = {list(NEAR_GOAL)}\n'
    Path("task.toml").write_text(f'{listed}[[objects]]\nobject = "{LETTERS / "I"}"\nstart = {list(STARTS["I"])}\n')
    command = ["deploy", "any", "--robot", "sim", "--task", "task.toml", "--json"]
    assert main([*command, "--dry-run"]) == 0
    assert math.dist(json.loads(capfd.readouterr().out)["landing"], STARTS["T"][:2]) < 0.15
    assert main([*command, "--trials", "2"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["attempts"], result["successes"]) == (2, 2)
    for trial in result["trials"]:
        assert_near(trial["objects"]["T"]["true_end"], NEAR_GOAL)
        assert Path(trial["moves"][0]["log"]).is_file()


@pytest.mark.long
def test_a_depth_camera_keeps_the_names_of_a_mesh_and_a_learned_shape_and_misses_one_that_is_taken():
    with phys2real.connect("sim", tracker="depth", objects=[LETTERS / "T"], on_table=TABLE) as robot:
        known, learned = robot.look()
        assert (known.name, learned.name) == ("T", "object-1")
        x, y, yaw = learned.pose
        assert robot.arrange({known: NEAR_GOAL, learned: (x + 0.04, y, yaw)}).success
        truth = robot.simulator.truth().poses
        assert_near(truth["T"], NEAR_GOAL)
        assert_near(truth["I"], (0.54, -0.15, 0.0))
        assert robot.look() == [known, learned]

        robot.simulator.move("I", None, after=0.5)
        with pytest.raises(Phys2RealError, match="object-1 was taken away"):
            robot.push(learned, goal=(x, y, yaw))
        assert_at_rest(robot)
        assert robot.look() == [known]


@pytest.mark.long
def test_the_foot_pushes_a_tall_object_that_only_the_camera_knows():
    trimesh.creation.box((0.07, 0.1, 0.14)).export("carton.stl")
    options = {"tracker": "depth", "pusher": "foot", "on_table": {"carton.stl": (0.5, 0.1, 0.0)}}
    with phys2real.connect("sim", **options) as robot:
        (carton,) = robot.look()
        assert carton.height == pytest.approx(0.14, abs=0.01)
        assert robot.push(carton, goal=(0.5, 0.02)).success
        assert math.dist(robot.simulator.truth().pose[:2], (0.5, 0.02)) < 0.02
    assert DeploymentFolder(robot.folder).deployment().cell.workspace.outer < 0.73
