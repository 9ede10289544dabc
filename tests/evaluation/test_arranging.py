import csv
import json
import re
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
from shapely import affinity

import phys2real
from phys2real import Belief, InputError
from phys2real.commands.main import main
from phys2real.core.episode import Ending, Episode, ObjectTrack
from phys2real.core.files import read_record
from phys2real.evaluation import arranging
from phys2real.evaluation.arranging import run_scenes
from phys2real.evaluation.outcomes import judge_arrangement
from phys2real.evaluation.scenes import TableScene
from phys2real.objects.model import load_object
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.runs.info import ReplayList
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.mujoco_world import MujocoWorld
from phys2real.task.goals import Region
from phys2real.task.surroundings import Obstacle

SQUARE = [(-0.03, -0.03), (0.03, -0.03), (0.03, 0.03), (-0.03, 0.03)]
STARTS = {"a": (0.5, 0.1, 0.0), "b": (0.5, -0.1, 0.0)}
HIGH = 0.08


def squares(goals, seed=0, **surroundings):
    run = ConfiguredRun.open("any").with_object(SQUARE).with_surroundings(**surroundings)
    return TableScene(dict.fromkeys(STARTS, run), STARTS, goals, seed)


def judged(goals, a, b, stop="settled", culprit=None):
    """The outcome of squares that lie at these poses, one second apart."""
    t = np.arange(len(a), dtype=float)
    tracks = (
        ObjectTrack("a", np.zeros((len(t), 3)), np.array(a)),
        ObjectTrack("b", np.zeros((len(t), 3)), np.array(b)),
    )
    episode = Episode(t, tracks[0].pose, tracks[0].pose[:, :2], stop=Ending(t[-1], stop), objects=tracks)
    return judge_arrangement(episode, squares(goals), 80.0, culprit)


def test_the_time_runs_until_every_object_is_at_its_goal_for_good():
    a = [(0.5, y, 0.0) for y in (0.1, 0.3, 0.3, 0.35, 0.32, 0.32)]
    b = [(0.5, y, 1.0) for y in (-0.1, -0.1, -0.3, -0.3, -0.3, -0.3)]
    outcome = judged({"a": (0.5, 0.3, 0.0), "b": (0.5, -0.3)}, a, b)
    assert (outcome.success, outcome.tight, outcome.time, outcome.culprit) == (True, False, 4.0, None)
    assert (outcome.position_error, outcome.yaw_error) == pytest.approx((0.02, 0.0), abs=1e-4)


@pytest.mark.parametrize(
    ("goal", "b_ends_at", "stop", "expected"),
    [
        ((0.5, 0.3, 0.0), -0.1, "settled", (None, None)),
        ((0.5, 0.3, 0.0), -0.15, "settled", ("missed", "b")),
        ((0.5, 0.3, 0.0), -0.15, "time_limit", ("time", "b")),
        ((0.5, 0.3, 0.0), -0.1, "toppled", ("toppled", "a")),
        ((0.5, -0.1, 0.0), -0.3, "settled", (None, None)),
    ],
)
def test_an_object_without_a_goal_must_stay_unless_it_is_in_the_way(goal, b_ends_at, stop, expected):
    outcome = judged({"a": goal}, [STARTS["a"], goal], [STARTS["b"], (0.5, b_ends_at, 0.0)], stop, "a")
    assert (outcome.cause, outcome.culprit) == expected
    assert outcome.time == (1.0 if outcome.success else 80.0)


def test_a_region_is_met_exactly_when_it_covers_the_object():
    notched = Region([(0.4, 0.0), (0.6, 0.0), (0.6, 0.3), (0.51, 0.3), (0.5, 0.15), (0.49, 0.3), (0.4, 0.3)])
    poses = np.random.default_rng(0).uniform((0.4, 0.0, -3), (0.6, 0.3, 3), (40, 3))
    verdicts = []
    for x, y, yaw in poses:
        square = affinity.translate(affinity.rotate(shapely.Polygon(SQUARE), yaw, (0, 0), use_radians=True), x, y)
        verdicts.append(judged({"a": notched}, [(x, y, yaw)], [STARTS["b"]]).success)
        assert verdicts[-1] == notched.polygon.covers(square)
    assert 5 < sum(verdicts) < 35


@pytest.fixture
def led(monkeypatch):
    """Run a scene once for each list of waypoints, with a pusher that is led through it while it claims to push `a`."""

    def run(scene, *paths, seconds=40, engine="mujoco"):
        unused = iter(paths)

        class Led:
            def __init__(self, *arguments):
                belief = Belief((0.0, 0.0), (0.01, 0.01))
                controller = SimpleNamespace(belief=belief)
                self.move = SimpleNamespace(
                    name="a", purpose="goal", goal=STARTS["a"], may_touch=(), controller=controller
                )
                waypoints = next(unused)
                self.left = [(*scene.pusher_start[:2], 0.15), (*waypoints[0][:2], 0.15), *waypoints]
                self.is_done = False

            def reset(self, goals):
                pass

            def step(self, poses, pusher, between):
                if np.linalg.norm(pusher - self.left[0]) < 0.003:
                    self.is_done = len(self.left) == 1
                    self.left = self.left[1:] or self.left
                return self.left[0]

        monkeypatch.setattr(arranging, "Arranger", Led)
        return run_scenes([scene] * len(paths), seconds=seconds, engine=engine)

    return run


WALL = (Obstacle(polygon=[(0.7, -0.05), (0.72, -0.05), (0.72, 0.05), (0.7, 0.05)], height=0.04),)
TABLE = ((0.0, -0.6), (0.9, -0.6), (0.9, 0.2), (0.0, 0.2))


@pytest.mark.parametrize(
    ("waypoints", "surroundings", "expected"),
    [
        ([(0.5, -0.1, TIP_CLEARANCE)], {}, ("struck", "b", ())),
        ([(0.5, 0.04, TIP_CLEARANCE), (0.5, 0.25, TIP_CLEARANCE)], {"table": TABLE}, ("fell", "a", ())),
        ([(0.65, 0.0, TIP_CLEARANCE), (0.76, 0.0, TIP_CLEARANCE)], {"obstacles": WALL}, ("touched", None, ())),
        ([(0.65, 0.0, HIGH), (0.76, 0.0, HIGH)], {"obstacles": WALL}, (None, None, ())),
        ([(0.5, -0.04, TIP_CLEARANCE), (0.5, -0.072, TIP_CLEARANCE)], {}, (None, None, ("b",))),
        ([(0.5, -0.04, TIP_CLEARANCE), (0.5, -0.11, TIP_CLEARANCE)], {}, ("missed", "b", ("b",))),
    ],
)
def test_each_mishap_is_named_with_its_object(led, waypoints, surroundings, expected):
    ((outcome, episode),) = led(squares({"a": STARTS["a"]}, **surroundings), waypoints)
    assert (outcome.cause, outcome.culprit, outcome.bumped) == expected
    assert episode.t[-1] < 20  # it ends at once, and not at its time limit


def test_an_object_that_leans_over_the_pushers_axis_has_not_been_struck(led):
    class Leaning(MujocoWorld):
        def step(self, path):
            motion = super().step(path)
            if motion.contacts.pusher.any():
                motion.pose[:, :, 0, 1] -= 0.015
            return motion

    waypoints = [(0.5, 0.04, TIP_CLEARANCE), (0.5, 0.07, TIP_CLEARANCE)]
    ((outcome, _),) = led(squares({"a": STARTS["a"]}), waypoints, engine=lambda setup: nullcontext(Leaning(setup)))
    assert outcome.cause is None


def test_an_object_that_walks_by_itself_has_not_been_bumped(led):
    class Trembling(MujocoWorld):
        walked = 0.0

        def step(self, path):
            motion = super().step(path)
            self.walked += 0.01
            motion.pose[:, :, 1, 2] += self.walked
            return motion

    scene = squares({"a": STARTS["a"]})
    ((outcome, episode),) = led(scene, [(0.6, 0.3, HIGH)], engine=lambda setup: nullcontext(Trembling(setup)))
    assert episode.objects[1].true_pose[-1, 2] > arranging.BUMP[1]
    assert outcome.bumped == ()


@pytest.mark.long
@pytest.mark.isaaclab
@pytest.mark.filterwarnings("ignore")
def test_isaac_lab_finds_touches_and_falls_though_it_has_no_obstacles_and_no_edges(led):
    wall = Obstacle(polygon=[(0.6, 0.05), (0.62, 0.05), (0.62, 0.15), (0.6, 0.15)], height=0.04)
    scene = squares({"a": (0.45, 0.1, 0.0)}, table=TABLE, obstacles=(wall,))
    low = TIP_CLEARANCE
    cases = [
        ([(0.5, -0.1, low)], ("struck", "b")),
        ([(0.5, 0.04, low), (0.5, 0.25, low)], ("fell", "a")),
        ([(0.44, 0.1, low), (0.55, 0.1, low)], ("touched", "a")),
        ([(0.61, 0.0, low), (0.61, 0.1, low)], ("touched", None)),
        ([(0.61, 0.0, HIGH), (0.61, 0.17, HIGH)], ("missed", "a")),
    ]
    paths, expected = zip(*cases, strict=True)
    trials = led(scene, *paths, engine="isaaclab")
    assert tuple((outcome.cause, outcome.culprit) for outcome, _ in trials) == expected


def test_the_time_limit_counts_for_each_goal(led):
    ((outcome, episode),) = led(squares({"a": (0.5, 0.3, 0.0), "b": (0.5, -0.3, 0.0)}), [(0.6, 0.0, HIGH)], seconds=0.8)
    assert (outcome.cause, outcome.culprit) == ("time", "a")
    assert (outcome.time, episode.t[-1]) == pytest.approx((1.6, 1.6))


def test_a_scenes_draws_depend_on_its_seed_alone_and_its_objects_share_one_tracker():
    first, again, other = (squares({}, seed) for seed in ((0, 1), (0, 1), (0, 2)))
    assert first.conditions.com.tolist() == again.conditions.com.tolist() != other.conditions.com.tolist()
    assert len(set(first.conditions.pose_latency.tolist())) == 1 and len(set(first.conditions.mass.tolist())) == 2
    assert [prior.mean for prior in first.priors_for("privileged").values()] == list(
        map(tuple, first.conditions.com.tolist())
    )


def test_scenes_of_any_size_come_back_in_order_and_one_without_a_plan_is_stuck():
    pair = squares({"a": (0.5, 0.2, 0.0)})
    alone = TableScene({"b": pair.runs["b"]}, {"b": STARTS["b"]}, {"b": (0.5, -0.2, 0.0)})
    ring = shapely.box(0.45, 0.05, 0.55, 0.15).exterior.buffer(0.005, join_style="mitre") - shapely.box(
        0.49, 0, 0.51, 0.1
    )
    caged = squares({"a": (0.5, 0.3, 0.0)}, obstacles=(Obstacle(polygon=ring.exterior.coords[:-1], height=0.03),))
    progress = []
    trials = run_scenes([pair, alone, caged], on_progress=lambda *done: progress.append(done))
    assert [[track.name for track in each.episode.objects] for each in trials] == [["a", "b"], ["b"], ["a", "b"]]
    assert [(each.outcome.cause, each.outcome.culprit) for each in trials] == [
        (None, None),
        (None, None),
        ("stuck", "a"),
    ]
    assert trials[2].outcome.detail and len(trials[2].episode.t) == 1
    assert progress == sorted(progress) and progress[-1] == (3, 3)


NAME = "=<b>left, T"
TASK = f"""
[[objects]]
object = "tblock"
name = "{NAME}"
start = [0.5, 0.35, 0.0]
goal = [0.5, 0.2, 0.8]
prior = "prior.json"

[[objects]]
name = "hammer"
start = [0.55, -0.15, 1.57]
region = [[0.25, -0.5], [0.75, -0.5], [0.75, -0.17], [0.25, -0.17]]
"""


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    (folder / "prior.json").write_text('{"mean": [0.0, 0.03], "sigma": [0.02, 0.03]}')
    (folder / "task.toml").write_text(TASK)
    return folder / "task.toml"


@pytest.fixture(scope="module")
def evaluated(task):
    return phys2real.evaluate("any", task=task, episodes=2, record=True, out=task.parent / "out")


def test_eval_arranges_the_listed_objects(evaluated):
    printed = evaluated.to_json()
    (result,) = printed["results"]
    assert (printed["engine"], result["method"], result["successes"], result["culprits"]) == ("mujoco", "filter", 2, {})
    assert [each["name"] for each in printed["objects"]] == list(printed["priors"]) == [NAME, "hammer"]
    assert printed["priors"][NAME]["source"] == "prior.json" and result["moves"] >= 2
    assert json.loads((evaluated.folder / "results.json").read_text())["summary"] == printed["summary"]

    assert json.loads((evaluated.folder / "replays.json").read_text())["format_version"] == 2
    (group,) = read_record(evaluated.folder / "replays.json", ReplayList, "").groups
    assert [load_object(evaluated.folder / each.object).name for each in group.objects] == ["tblock", "hammer"]
    for trial in group.trials:
        last = list(csv.DictReader((evaluated.folder / trial.log).read_text().splitlines()))[-1]
        assert [float(last[f"object1_true_{part}"]) for part in "xy"] == pytest.approx((0.5, 0.2), abs=0.015)
        assert float(last["object2_true_y"]) < -0.17 and last["stop"] == "settled"


def test_names_stay_text_in_the_report_and_the_trials(evaluated):
    page = evaluated.report.read_text()
    assert NAME not in page and "=&lt;b&gt;left, T" in page
    assert len(re.findall(r'<g class="object\d">.*?animateTransform', page)) == 2
    rows = list(csv.DictReader((evaluated.folder / "trials.csv").read_text().splitlines()))
    assert [row["object1_name"] for row in rows] == [f"'{NAME}"] * 2
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


def test_identify_learns_each_object_from_its_own_pushes(evaluated, tmp_path):
    log = next(evaluated.folder.glob("logs/*/trial-0001.csv"))
    row = next(csv.DictReader((evaluated.folder / "trials.csv").read_text().splitlines()))
    for number, (obj, name) in enumerate((("tblock", NAME), ("hammer", None)), start=1):
        found = phys2real.identify(obj, log, name=name, out=tmp_path / obj)
        truth = [float(row[f"object{number}_com_{axis}"]) for axis in "xy"]
        assert found.pushes and not found.warnings
        assert (np.abs(np.subtract(found.belief.mean, truth)) < 3 * np.array(found.belief.sigma)).all()
    with pytest.raises(InputError, match="Choose one with --name"):
        phys2real.identify("tblock", log, out=tmp_path / "unclear")


def test_diagnose_asks_which_object_and_then_takes_its_moves_alone(evaluated, tmp_path, capfd):
    (logs,) = evaluated.folder.glob("logs/*")
    assert main(["diagnose", "any", str(logs), "--out", str(tmp_path / "unclear")]) == 2
    assert "Choose one of them with --name" in capfd.readouterr().err
    assert main(["diagnose", "any", str(evaluated.folder), "--name", "hammer", "--json", "--out", str(tmp_path)]) == 0
    diagnosis = json.loads(capfd.readouterr().out)
    assert (diagnosis["object"], diagnosis["failures"]) == ("hammer", {})
    assert diagnosis["attempts"] >= 2


def test_imitate_takes_each_move_of_the_chosen_object_as_a_demonstration(evaluated, tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr("phys2real.learning.imitation.LEAST_DEMONSTRATIONS", 2)
    monkeypatch.setattr("phys2real.learning.imitation.imitate_into", lambda *arguments: given.extend(arguments[3]))
    imitated = phys2real.imitate(evaluated.folder, object="tblock", name=NAME, out=tmp_path / "run")
    assert len(given) >= 2 and not any("left out" in each for each in imitated.warnings)
    assert all(0.15 < y < 0.4 for each in given for y in each.pose[:, 1])


def test_runs_are_compared_on_the_same_scenes(tmp_path, capfd):
    (tmp_path / "task.toml").write_text(TASK.replace('prior = "prior.json"', "").replace('"hammer"', '"tblock"'))
    options = {"task": tmp_path / "task.toml", "episodes": 1, "seconds": 1, "out": tmp_path / "out"}
    (pairing,) = phys2real.evaluate(["any", "tblock"], **options).findings.pairings
    assert (pairing.run, pairing.object) == ("tblock", f"{NAME} and tblock")
    first, second = csv.DictReader((tmp_path / "out/trials.csv").read_text().splitlines())
    assert all(first[key] == second[key] for key in first if key.startswith(("object", "rod_")))
    assert "tblock was not trained among obstacles" in capfd.readouterr().err


def test_a_failure_is_reported_with_its_object(task, tmp_path):
    evaluated = phys2real.evaluate("any", task=task, episodes=1, seconds=1, methods=["dr", "privileged"], out=tmp_path)
    ((culprit, count),) = evaluated.results[0].culprits["time"].items()
    assert count == 1 and f"{culprit} was not at its goal in time" in evaluated.to_json()["summary"]
    assert "Trial 1 of dr failed (time). At 2.0 s: " in evaluated.report.read_text()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"object": "tblock"}, "leave out --object"),
        ({"engine": "planar"}, "mujoco or isaaclab"),
        ({"sweep": True}, "--sweep is for one object"),
        ({"prior": "prior.json"}, "its own `prior`"),
        ({"episodes": 10**6}, "at most 10,000"),
        ({"methods": ["diffusion"]}, "has not learned"),
    ],
)
def test_options_that_do_not_suit_several_objects_are_refused(task, tmp_path, options, complaint):
    with pytest.raises(InputError, match=complaint):
        phys2real.evaluate("any", task=task, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_goals_that_overlap_are_refused_before_any_trial(tmp_path):
    sections = (
        f"[[objects]]\nobject = 'tblock'\nname = '{y}'\nstart = [0.5, {y}, 0]\ngoal = [0.5, 0, 0]" for y in (0.3, -0.3)
    )
    (tmp_path / "task.toml").write_text("\n".join(sections))
    with pytest.raises(InputError, match="overlap"):
        phys2real.evaluate("any", task=tmp_path / "task.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_example_is_tidied(checkout, tmp_path):
    (result,) = phys2real.evaluate("any", task=checkout / "examples/tidy.toml", episodes=1, out=tmp_path).results
    assert (result.successes, result.bumps) == (1, 0) and result.moves >= 4
