"""`Arranger`, driven as a user would: by a loop of the test's own, on a MuJoCo model that the product did not build."""

import inspect
import itertools
import math

import mujoco
import numpy as np
import pytest
import shapely
from shapely import affinity

from phys2real import Arranger, Belief, Controller, InputError, Region
from phys2real.objects.model import load_object

HEIGHT = 0.04
ROD = '<geom name="pusher" type="cylinder" size="0.01" fromto="0 0 0 0 0 0.12"/>'
FOOT = """<geom name="pusher" type="cylinder" size="0.03" fromto="0 0 0 0 0 0.009"/>
<geom type="cylinder" size="0.007" fromto="0 0 0.009 0 0 0.3"/>"""


def box(*bounds):
    return shapely.box(*bounds).exterior.coords[:-1]


CUBE = box(-0.03, -0.03, 0.03, 0.03)
BAR = box(-0.025, -0.06, 0.025, 0.06)
CORRIDOR = box(0.3, -0.5, 0.62, 0.5)


class Table:
    """Rectangular blocks, and a pusher that goes exactly to each target. Every step is checked for safety."""

    def __init__(self, outlines, starts, pusher=(0.45, 0.3, 0.1), shape=ROD, coms=None, noise=0.0):
        bodies = "".join(
            f"""<body name="{name}"><freejoint/>
            <inertial pos="{" ".join(map(str, (coms or {}).get(name, (0, 0))))} {HEIGHT / 3}" mass="0.2"
                diaginertia="2e-4 2e-4 3e-4"/>
            <geom type="box" size="{" ".join(map(str, np.max(outline, axis=0)))} {HEIGHT / 2}" pos="0 0 {HEIGHT / 2}"/>
            </body>"""
            for name, outline in outlines.items()
        )
        self.model = mujoco.MjModel.from_xml_string(
            f"""<mujoco><option timestep="0.004" cone="elliptic"/><default><geom friction="0.4"/></default><worldbody>
            <geom type="plane" size="2 2 1"/><body name="pusher" mocap="true">{shape}</body>{bodies}
            </worldbody></mujoco>"""
        )
        self.data = mujoco.MjData(self.model)
        self.outlines, self.noise, self.random = outlines, noise, np.random.default_rng(0)
        self.radius = self.model.geom("pusher").size[0]
        self.data.mocap_pos[0] = pusher
        self.path, self.moves, self.touching = [self.pusher], [], set()
        for name, pose in starts.items():
            self.place(name, pose)

    def place(self, name, pose):
        x, y, yaw = pose
        self._joint(name)[:] = x, y, 0, math.cos(yaw / 2), 0, 0, math.sin(yaw / 2)

    def _joint(self, name):
        return self.data.qpos.reshape(-1, 7)[list(self.outlines).index(name)]

    @property
    def pusher(self):
        return self.data.mocap_pos[0].copy()

    def pose(self, name):
        x, y, _, w, _, _, z = self._joint(name)
        return np.array([x, y, 2 * math.atan2(z, w)])

    def tracked(self):
        noise = self.noise * np.array([1, 1, 10])
        return {name: self.pose(name) + self.random.normal(0, noise) for name in self.outlines}

    def footprint(self, name):
        x, y, yaw = self.pose(name)
        return affinity.translate(affinity.rotate(shapely.Polygon(self.outlines[name]), yaw, (0, 0), True), x, y)

    def is_at(self, name, goal):
        pose = self.pose(name)
        is_turned = len(goal) == 2 or abs(math.remainder(pose[2] - goal[2], math.tau)) <= 0.1
        return math.dist(pose[:2], goal[:2]) <= 0.02 and is_turned

    def follow(self, target, period):
        assert math.dist(target, self.pusher) <= 0.1 * period + 1e-6
        for point in np.linspace(self.pusher, target, round(period / self.model.opt.timestep) + 1)[1:]:
            self.data.mocap_pos[0] = point
            mujoco.mj_step(self.model, self.data)
            for pair, normal in zip(self.data.contact.geom.tolist(), self.data.contact.frame[:, 2], strict=True):
                if 0 not in pair:
                    names = frozenset(self.model.body(self.model.geom_bodyid[geom]).name for geom in pair)
                    assert abs(normal) < 0.7, f"one of {set(names)} came down on the other"
                    self.touching.add(names)
        assert np.abs(self.data.qpos.reshape(-1, 7)[:, 4:6]).max() < 0.05, "an object has tilted"
        self.path.append(self.pusher)

    def drive(self, arranger, until=lambda: False, seconds=90, convert=lambda values: values):
        """Step until the arranger is done, or `until` is true."""
        for _ in range(round(seconds / arranger.period)):
            poses = {name: convert(pose) for name, pose in self.tracked().items()}
            self.follow(arranger.step(object_poses=poses, pusher_xyz=convert(self.pusher)), arranger.period)
            if (move := arranger.move) is not None and self.moves[-1:] != [(move.name, move.purpose)]:
                self.moves.append((move.name, move.purpose))
            if arranger.is_done or until():
                return
        pytest.fail(f"not done after {self.moves}")

    @property
    def collisions(self):
        return [pair for pair in self.touching if "pusher" not in pair]


def arranged(outlines, starts, goals, *, load=None, **table_options):
    """The table and its arranger, once that is done."""
    table = Table(outlines, starts, **table_options)
    arranger = Arranger.load("any", objects=outlines, **(load or {}))
    arranger.reset(goals=goals)
    table.drive(arranger)
    assert all(table.is_at(name, goal) for name, goal in goals.items() if not isinstance(goal, Region))
    return table, arranger


PAIR = {"a": CUBE, "b": BAR}
STARTS = {"a": (0.5, 0.12, 0.0), "b": (0.5, -0.12, 0.5)}
SWAPPED = {"a": (0.5, -0.12, 0.6), "b": (0.5, 0.12, -0.4)}
COMS = {"a": (0.0, 0.0), "b": (0.0, 0.03)}


@pytest.fixture(scope="module")
def swap():
    return arranged(PAIR, STARTS, SWAPPED, coms=COMS, noise=0.001)


def test_one_of_two_objects_that_change_places_is_parked(swap):
    table, _ = swap
    (parked, _), (other, _), *_ = table.moves
    assert table.moves[:3] == [(parked, "park"), (other, "goal"), (parked, "goal")]
    assert not table.collisions


def test_the_pusher_lifts_between_objects_and_rests_above_them(swap):
    table, arranger = swap
    is_high = np.array(table.path)[:, 2] > HEIGHT
    assert np.count_nonzero(is_high[1:] & ~is_high[:-1]) >= 3
    for _ in range(10):
        table.follow(arranger.step(table.tracked(), table.pusher), arranger.period)
    assert arranger.is_done and table.pusher[2] > 0.05
    assert np.ptp(table.path[-7:], axis=0).max() < 1e-9


def test_each_object_keeps_its_own_belief(swap):
    _, arranger = swap
    beliefs = arranger.beliefs
    for name, com in COMS.items():
        assert beliefs[name].mean == pytest.approx(com, abs=0.012)
    fresh = Arranger.load("any", PAIR, prior={"b": beliefs["b"]})
    assert beliefs["b"].sigma[1] < Arranger.load("any", PAIR).beliefs["b"].sigma[1] / 2
    fresh.reset(STARTS)
    assert fresh.beliefs["b"] == beliefs["b"] != fresh.beliefs["a"]


def test_a_chain_is_pushed_in_the_order_that_needs_no_parking():
    outlines = dict.fromkeys("abc", CUBE)
    places = [(0.5, y, 0.0) for y in (0.3, 0.15, 0.0, -0.15)]
    table, _ = arranged(outlines, dict(zip("abc", places, strict=False)), dict(zip("abc", places[1:], strict=True)))
    assert list(dict.fromkeys(table.moves)) == [("c", "goal"), ("b", "goal"), ("a", "goal")]
    assert not table.collisions


def test_an_object_that_blocks_the_only_route_is_moved_and_put_back():
    outlines = {"a": CUBE, "gate": box(-0.12, -0.02, 0.12, 0.02)}
    starts = {"a": (0.46, 0.25, 0.0), "gate": (0.46, 0.0, 0.0)}
    table, _ = arranged(outlines, starts, {"a": (0.46, -0.25)}, load={"workspace": CORRIDOR})
    assert table.moves[0] == ("gate", "park") and table.moves[-1] == ("gate", "goal")
    assert table.is_at("gate", starts["gate"]) and not table.collisions
    assert shapely.Polygon(CORRIDOR).buffer(1e-6).covers(shapely.LineString(np.array(table.path)[:, :2]))


def test_an_object_without_a_goal_is_pushed_off_anothers_goal():
    table, _ = arranged(PAIR, STARTS, {"a": SWAPPED["a"]})
    assert list(dict.fromkeys(table.moves)) == [("b", "park"), ("a", "goal")] and not table.collisions


LARGE = {
    "paddle": shapely.Point(0, -0.05).buffer(0.1, quad_segs=6) | shapely.box(-0.015, 0, 0.015, 0.2),
    "tray": shapely.box(-0.08, -0.115, 0.08, 0.115),
    "slab": shapely.box(-0.07, -0.1, 0.07, 0.1),
    "tile": shapely.box(-0.06, -0.08, 0.06, 0.08),
    "oval": affinity.scale(shapely.Point(0, 0).buffer(0.1, quad_segs=6), 0.6, 1.3),
    "disc": shapely.Point(0, 0).buffer(0.08, quad_segs=8),
}
ARC = [(0.39, -0.359), (0.514, -0.13), (0.514, 0.13), (0.39, 0.359)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start_yaws", "goal_yaws"),
    [
        (
            {"paddle": 0.517, "slab": -2.951, "tile": -1.603, "tray": 0.083},
            {"slab": 3.082, "paddle": 1.996, "tray": 1.118, "tile": -1.62},
        ),
        (
            {"oval": 0.013, "disc": -2.478, "tray": -1.921, "paddle": -1.592},
            {"tray": -2.426, "paddle": 0.505, "disc": 1.956, "oval": -2.645},
        ),
    ],
)
def test_there_is_a_plan_for_large_objects_that_must_clear_a_lane_for_each_other(start_yaws, goal_yaws):
    starts, goals = (
        {name: (*place, yaw) for place, (name, yaw) in zip(ARC, yaws.items(), strict=True)}
        for yaws in (start_yaws, goal_yaws)
    )
    arranger = Arranger.load("any", {name: LARGE[name].exterior.coords[:-1] for name in starts})
    arranger.reset(goals)
    arranger.step(starts, (0.37, 0.52, 0.1))
    assert arranger.move.purpose == "park"


def test_objects_that_touch_are_parted_and_sorted_into_regions():
    outlines = dict.fromkeys("abcd", CUBE)
    corners = itertools.product((0.5, 0.5602), (-0.0301, 0.0301))
    starts = {name: (*xy, 0.0) for name, xy in zip(outlines, corners, strict=True)}
    left, right = box(0.35, 0.18, 0.6, 0.4), box(0.35, -0.4, 0.6, -0.18)
    goals = {"a": Region(left), "b": Region(right), "c": Region(right), "d": Region(left)}
    table, _ = arranged(outlines, starts, goals, noise=0.0005)
    assert table.moves[0][1] == "part"
    assert all(shapely.Polygon(goal.corners).covers(table.footprint(name)) for name, goal in goals.items())


def test_a_disturbed_object_is_put_back_whether_or_not_it_has_a_goal():
    goals = {"a": (0.5, 0.25, 0.0)}
    table, arranger = Table(PAIR, STARTS), Arranger.load("any", PAIR)
    arranger.reset(goals)
    table.drive(arranger, until=lambda: table.pose("a")[1] > 0.15)
    table.place("b", (0.56, -0.2, 1.0))
    table.drive(arranger)
    assert table.is_at("a", goals["a"]) and table.is_at("b", STARTS["b"])

    table.place("a", (0.45, 0.33, 0.5))
    table.drive(arranger)
    assert table.is_at("a", goals["a"]) and table.is_at("b", STARTS["b"]) and not table.collisions


def test_a_foot_changes_the_places_of_two_objects():
    table, _ = arranged(PAIR, STARTS, SWAPPED, load={"pusher": "foot"}, shape=FOOT, noise=0.001)
    assert not table.collisions


def test_a_pusher_that_starts_on_the_table_rises_over_an_object_in_its_way():
    table, _ = arranged(PAIR, STARTS, {"a": (0.5, 0.25)}, pusher=(0.5, -0.21, 0.003))
    assert table.touching == {frozenset({"pusher", "a"})}


def test_the_pusher_keeps_30_cm_from_the_base():
    """The straight flight from its start, and between the two objects, would pass much nearer."""
    starts = {"a": (0.25, 0.3, 0.0), "b": (0.25, -0.3, 0.0)}
    goals = {"a": (0.33, 0.38), "b": (0.33, -0.38)}
    table, _ = arranged(dict.fromkeys("ab", CUBE), starts, goals, pusher=(0.15, 0.3, 0.1))
    assert shapely.LineString(np.array(table.path)[:, :2]).distance(shapely.Point(0, 0)) >= 0.3


@pytest.mark.parametrize("convert", [np.ndarray.tolist, tuple, np.float32])
def test_poses_may_be_lists_tuples_or_arrays_and_objects_may_be_folders(convert, checkout):
    folder = checkout / "usd_assets/tblock"
    arranger = Arranger.load("any", {"a": convert(np.array(CUBE)), "folder": folder, "named": "hammer"})
    arranger.reset({"a": convert(np.array([0.5, 0.08, 0.0]))})
    poses = {"a": (0.5, 0.0, 0.0), "folder": (0.5, 0.4, 0.0), "named": (0.5, -0.4, 0.0)}
    pusher = np.array([0.5, 0.5, 0.003])
    block = affinity.translate(shapely.Polygon(load_object(folder).footprint), 0.5, 0.4).buffer(0.01)
    for _ in range(25):
        target = arranger.step({name: convert(np.array(pose)) for name, pose in poses.items()}, convert(pusher))
        assert type(target) is tuple and all(type(value) is float for value in target)
        pusher = np.array(target)
        assert pusher[2] > load_object(folder).height or not block.contains(shapely.Point(target[:2]))
        if pusher[2] < 0.004 and pusher[1] < 0.1:
            break
    assert pusher[2] < 0.004 and pusher[1] < -0.03  # it has landed behind the object


def test_load_takes_the_keywords_of_the_controller():
    keywords = set(inspect.signature(Controller.load).parameters) - {"object"}
    assert keywords <= set(inspect.signature(Arranger.load).parameters)
    edge = box(0.0, -0.6, 0.9, 0.2)
    arranger = Arranger.load("any", PAIR, method="dr", table=edge, pusher_radius=0.015, goal_yaw="symmetric")
    arranger.reset({"a": (0.5, 0.12, math.pi / 2)})
    assert arranger.step(STARTS, (0.4, 0.0, 0.003)) == (0.4, 0.0, 0.003) and arranger.move is None
    with pytest.raises(InputError, match="a is stuck"):
        arranger.reset({"a": (0.5, 0.3, 0.0)})
        arranger.step(STARTS, (0.4, 0.0, 0.003))


def test_without_a_plan_it_names_the_stuck_object_and_moves_nothing(tmp_path):
    cage = shapely.box(0.44, 0.06, 0.56, 0.18).exterior.buffer(0.005, join_style="mitre") - shapely.box(
        0.49, 0, 0.51, 0.1
    )
    task = tmp_path / "task.toml"
    task.write_text(f"[[obstacles]]\nheight = 0.03\npolygon = {[list(each) for each in cage.exterior.coords[:-1]]}")
    arranger = Arranger.load("any", PAIR, task=task)
    arranger.reset({"a": (0.5, 0.35, 0.0), "b": (0.5, -0.3, 0.0)})  # b alone could go
    for _ in range(2):
        with pytest.raises(InputError, match=r"^a is stuck: no route"):
            arranger.step(STARTS, (0.4, 0.0, 0.1))
    assert arranger.move is None and not arranger.is_done
    assert arranger.step(STARTS | {"a": (0.45, 0.3, 0.0)}, (0.4, 0.0, 0.1)) != (0.4, 0.0, 0.1)


@pytest.mark.slow
def test_an_object_that_does_not_slide_is_given_up():
    arranger = Arranger.load("any", {"glued": CUBE}, method="dr")
    arranger.reset({"glued": (0.5, 0.2, 0.0)})
    pusher = (0.4, 0.0, 0.1)
    with pytest.raises(InputError, match=r"^glued is stuck at"):
        for _ in range(600):
            pusher = arranger.step({"glued": (0.5, 0.0, 0.0)}, pusher)


def test_an_object_that_is_taken_away_stops_the_task_until_it_is_back():
    goals = {"a": (0.5, 0.25, 0.0)}
    table, arranger = Table(PAIR, STARTS), Arranger.load("any", PAIR)
    arranger.reset(goals)
    table.drive(arranger, until=lambda: table.pose("a")[1] > 0.15)
    for poses, name in (({"a": table.pose("a")}, "b"), ({"a": None, "b": table.pose("b")}, "a")):
        with pytest.raises(InputError, match=f"no pose for {name}"):
            arranger.step(poses, table.pusher)
    table.drive(arranger)
    assert table.is_at("a", goals["a"])


@pytest.fixture(scope="module")
def idle():
    arranger = Arranger.load("any", PAIR)
    arranger.reset(STARTS)
    return arranger


@pytest.mark.parametrize(
    ("goals", "complaint"),
    [
        ({"a": (0.5, 0.0, 0.0), "b": (0.5, 0.08, 0.0)}, "goals of a and b overlap"),
        ({"a": (0.5, 0.0), "b": (0.5, 0.0)}, "goals of a and b overlap"),
        ({"mug": (0.5, 0.0, 0.0)}, "goal for 'mug', but no object.*a, b"),
        ({"a": (1.5, 0.0, 0.0)}, "goal of a.*unreachable"),
        ({"a": (0.72, 0.0, 0.0)}, "goal of a.*unreachable"),
        ({"a": (0.5, math.nan, 0.0)}, "goal of a must be 3 finite numbers"),
        ({"a": "left"}, "goal of a must be a pose"),
        ({"a": (0.5, 0.0, 45)}, "goal of a .* radians"),
        ({"a": box(1.5, 0.0, 1.8, 0.3)}, "region of a is unreachable"),
        (dict.fromkeys("ab", box(0.5, 0.0, 0.58, 0.08)), "too small to hold a, b"),
        ({"a": box(400, 0, 600, 200)}, "in metres"),
        ([(0.5, 0.0, 0.0)], "must be a dict"),
    ],
)
def test_bad_goals_are_refused_and_the_old_ones_stay(idle, goals, complaint):
    with pytest.raises(InputError, match=complaint):
        idle.reset(goals)
    assert idle.step(STARTS, (0.4, 0.0, 0.1)) == (0.4, 0.0, 0.1)


@pytest.mark.parametrize(
    ("poses", "pusher", "complaint"),
    [
        ({"a": STARTS["a"]}, (0.4, 0.0, 0.1), "no pose for b"),
        (STARTS | {"mug": (0.5, 0.3, 0.0)}, (0.4, 0.0, 0.1), "pose for 'mug', but no object"),
        (STARTS | {"a": (500, 120, 0)}, (0.4, 0.0, 0.1), "in metres"),
        (STARTS | {"a": (0.5, math.inf, 0)}, (0.4, 0.0, 0.1), "pose of a must be 3 finite numbers"),
        (list(STARTS.values()), (0.4, 0.0, 0.1), "must be a dict"),
        (STARTS, (0.4, 0.0), "pusher_xyz must be 3 finite numbers"),
        (STARTS, (0.1, 0.0, 0.1), "outside the workspace"),
        (STARTS, (0.4, 0.0, 100), "height above the table"),
    ],
)
def test_bad_readings_are_refused(idle, poses, pusher, complaint):
    with pytest.raises(InputError, match=complaint):
        idle.step(poses, pusher)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"objects": {}}, "0 objects"),
        ({"objects": [CUBE]}, "must be a dict"),
        ({"objects": {"a": np.multiply(CUBE, 1000)}}, "^a: .*millimetres"),
        ({"objects": {"a": "no/such/folder"}}, "^a: "),
        ({"prior": Belief((0, 0), (0.01, 0.01))}, "prior must be a dict"),
        ({"prior": {"mug": "prior.json"}}, "prior for 'mug'"),
        ({"prior": {"a": (0.0, 0.0)}}, "^a: The prior must be a Belief"),
        ({"pusher": "spoon"}, "Unknown pusher"),
        ({"tolerance": (20, 5)}, "tolerance"),
    ],
)
def test_bad_arguments_of_load_are_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        Arranger.load("any", **({"objects": PAIR} | options))


def test_a_step_needs_goals():
    with pytest.raises(InputError, match="reset"):
        Arranger.load("any", PAIR).step(STARTS, (0.4, 0.0, 0.1))
