import math
import re
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import shapely
import trimesh
from trimesh.creation import box, cylinder, revolve

from phys2real import evaluate
from phys2real.commands.main import main
from phys2real.control.scenarios import choose_scenarios
from phys2real.core.errors import InputError
from phys2real.evaluation.trials import run_trials, standard_trials
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.leaning import Body, Profile, leans, pushes_on
from phys2real.objects.model import find_object, flat_object, load_object
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.objects.stability import find_hazard, require_pushable
from phys2real.runs.compatibility import hazard_in_task
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.mujoco_world import MujocoWorld
from phys2real.sim.world import WorldSetup

pytestmark = pytest.mark.usefixtures("without_pictures")

ROD = Pusher()
HAND = Pusher(kind="hand")
SIDE_OF_ROD = Profile((TIP_CLEARANCE, 0.2), (0.01, 0.01))
RECTANGLE = [(-0.04, -0.06), (0.04, -0.06), (0.04, 0.06), (-0.04, 0.06)]


def cone(foot, rim, height):
    return revolve([(0, 0), (foot, 0), (rim, height), (0, height)], sections=48)


def leans_of(mesh, friction):
    """Under each push, in degrees, with the CoM over the origin."""
    support = shapely.multipoints(mesh.vertices[mesh.vertices[:, 2] < 1e-9, :2]).convex_hull.exterior.coords[:-1]
    body = Body(mesh.triangles, support, support, mesh.center_mass[2], 0.2)
    pushes = pushes_on(body, 0.01, SIDE_OF_ROD, [TIP_CLEARANCE])
    count = len(pushes.widths)
    return np.degrees(leans(body, pushes, SIDE_OF_ROD, np.zeros((count, 2)), np.full(count, friction), most=count))


@pytest.fixture
def bring(tmp_path):
    """Import a mesh as thing.stl. Returns the object and its folder."""

    def imported(mesh, **options):
        folder = tmp_path / f"thing-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        mesh.export(folder / "thing.stl")
        options = options or {"up": "z"}
        return import_mesh(folder / "thing.stl", folder, "thing", 0.2, units="m", **options).obj, folder

    return imported


@pytest.mark.parametrize("overhang", [0.006, 0.012])
def test_a_cup_leans_until_the_rod_meets_its_foot(overhang):
    wall = math.degrees(math.atan2(overhang, 0.1))
    angles = leans_of(cone(0.03, 0.03 + overhang, 0.1), 0.6)
    assert np.median(angles) == pytest.approx(wall, abs=0.7)
    assert angles.max() < wall + 2  # a push at a slant leans it a little farther


def test_a_cup_slides_upright_while_friction_times_the_lips_height_is_well_within_its_foot():
    cup = cone(0.04, 0.05, 0.08)  # it leans from a friction of about 0.04 / 0.08
    assert leans_of(cup, 0.4).max() < 1 < 6 < leans_of(cup, 0.6).max()


def test_an_upright_wall_is_met_at_its_foot_however_tall_it_is():
    assert leans_of(cone(0.03, 0.03, 0.15), 1.0).max() < 1


@pytest.mark.parametrize(("sides", "heading", "rolls"), [(4, 0.3, False), (12, 0.0, True), (40, 1.0, True)])
def test_a_bar_rolls_if_it_has_many_sides_whichever_way_it_lies(bring, sides, rolls, heading):
    bar = cylinder(0.02, segment=[(0, 0, 0), (0.16 * math.cos(heading), 0.16 * math.sin(heading), 0)], sections=sides)
    hazard = find_hazard(*bring(bar, lay_flat=True, keep_frame=True), ROD)
    assert (hazard is not None and "roll" in hazard.cause) == rolls


@pytest.mark.parametrize(("rim", "is_refused"), [(0.027, False), (0.048, True)])
@pytest.mark.slow
def test_the_verdict_on_a_cup_is_borne_out_in_mujoco(bring, rim, is_refused):
    _, folder = bring(cone(0.032, rim, 0.09))
    run = ConfiguredRun.open("any").with_object(folder)
    scenarios = choose_scenarios(run.obj)
    trials = standard_trials(run, scenarios, 4, seed=0)
    world = MujocoWorld(WorldSetup.drawn([(run.obj, folder)], run.settings, trials, (), [()] * 4))
    list(
        run_trials(run, scenarios, ["dr"], trials, engine=lambda _: nullcontext(world), steps=20, seed=0, device="cpu")
    )
    assert (hazard_in_task(run) is not None) == (np.degrees(world.greatest_tilt.max()) > 5) == is_refused


def test_the_built_in_objects_are_accepted(obj):
    assert find_hazard(obj, find_object(obj.name), ROD) is None
    assert find_hazard(obj, None, ROD) is None


def test_the_hand_takes_the_tblock_and_would_wedge_on_the_hammer(tblock):
    assert find_hazard(tblock, find_object("tblock"), HAND) is None
    assert find_hazard(load_object("hammer"), find_object("hammer"), HAND).kind == "wedges"


@pytest.mark.parametrize(
    ("height", "pusher", "clearance", "kind"),
    [
        (0.0049, ROD, 0.003, "missed"),
        (0.005, ROD, 0.003, None),
        (0.007, ROD, 0.006, "missed"),
        (0.118, ROD, 0.003, None),
        (0.119, ROD, 0.003, "too tall"),
        (0.119, ROD, 0.006, None),
        (0.044, HAND, 0.003, None),
        (0.045, HAND, 0.003, "too tall"),
    ],
)
def test_an_object_must_reach_the_tip_and_pass_under_the_wrist_or_the_palm(height, pusher, clearance, kind):
    hazard = find_hazard(flat_object("block", RECTANGLE, height, 0.2), None, pusher, clearance)
    assert (hazard and hazard.kind) == kind


def test_the_advised_rod_and_clearance_are_the_least_change_that_works():
    tall, thin = (flat_object("block", RECTANGLE, height, 0.2) for height in (0.15, 0.004))
    length = float(re.search(r"push it with a rod of (\d+) cm", str(find_hazard(tall, None, ROD)))[1]) / 100
    assert find_hazard(tall, None, Pusher(length=length)) is None
    assert find_hazard(tall, None, Pusher(length=length - 0.01)).kind == "too tall"
    clearance = float(re.search(r"clearance = ([\d.]+\d)", str(find_hazard(thin, None, ROD)))[1])
    assert find_hazard(thin, None, ROD, clearance) is None
    assert find_hazard(thin, None, ROD, clearance + 0.0005).kind == "missed"


def test_no_clearance_is_advised_that_is_within_the_arms_error_in_height():
    hazard = find_hazard(flat_object("card", RECTANGLE, 0.0036, 0.2), None, ROD)
    assert hazard.kind == "missed" and "clearance =" not in str(hazard)


def test_a_raised_tip_that_would_pass_over_a_brim_is_refused(bring):
    hat = revolve([(0, 0), (0.06, 0), (0.06, 0.005), (0.03, 0.005), (0.03, 0.03), (0, 0.03)], sections=24)
    obj, folder = bring(hat)
    assert find_hazard(obj, folder, ROD) is None
    assert re.search("would pass over .* Set clearance = 0.003", str(find_hazard(obj, folder, ROD, 0.006)))


@pytest.mark.parametrize(("width", "kind"), [(0.042, "tips"), (0.048, None)])
def test_a_bevelled_bar_is_refused_even_if_only_one_push_in_2000_would_overturn_it(bring, width, kind):
    section = (width / 4, 0.0), (width / 2, 0.007), (width / 4, 0.014)
    bar = trimesh.convex.convex_hull([(x, side * y, z) for x in (-0.05, 0.05) for side in (1, -1) for y, z in section])
    hazard = find_hazard(*bring(bar), ROD)
    assert (hazard and hazard.kind) == kind


@pytest.mark.parametrize(("blade", "is_refused"), [(0.0036, True), (0.0042, True), (0.0055, False), (0.002, False)])
def test_a_blade_that_the_tip_would_ride_up_on_is_refused_but_not_one_that_it_meets_or_clears(bring, blade, is_refused):
    handle, tang = box(bounds=[(0, -0.01, 0), (0.08, 0.01, 0.015)]), box(bounds=[(0.07, -0.01, 0), (0.16, 0.01, blade)])
    obj, folder = bring(handle + tang)
    hazard = find_hazard(obj, folder, ROD)
    assert (hazard is not None and hazard.kind == "missed") == is_refused
    if is_refused:
        assert "may ride up on it" in str(hazard)
        assert ("clearance = 0.002 " in str(hazard)) == (blade >= 0.004)  # a lower tip would scrape the table


@pytest.mark.parametrize(("height", "mass", "wedges"), [(0.03, 0.3, False), (0.03, 0.5, True), (0.015, 1.8, False)])
def test_the_hand_wedges_on_a_heavy_object_whose_top_meets_its_widening_fingers(height, mass, wedges):
    # Pressing down by 49°, a friction of 0.7 takes 0.7 / (cos 49° - 0.7 sin 49°) weights: 20 N at 0.37 kg.
    hazard = find_hazard(flat_object("block", RECTANGLE, height, mass), None, HAND)
    assert (hazard is not None) == wedges
    assert not wedges or (hazard.kind == "wedges" and "rod of 12 cm" in str(hazard))


@pytest.mark.parametrize(
    ("mesh", "advice"),
    [
        (box((0.06, 0.19, 0.28)), "--lay-flat"),
        (cone(0.03, 0.045, 0.09), "--up z --upside-down"),
        (box((0.007, 0.15, 0.007)), "--com-range"),
    ],
)
def test_importing_again_as_advised_gives_an_object_that_is_accepted(bring, tmp_path, mesh, advice):
    obj, folder = bring(mesh)
    options = re.search(
        r"`import` thing\.stl with ((--[a-z-]+( [xyz]| 0\.\d)? ?)+)", str(find_hazard(obj, folder, ROD))
    )[1]
    assert options.startswith(advice)
    again = tmp_path / "again"
    assert main(["import", str(folder / "thing.stl"), "--mass", "0.2", "--out", str(again), *options.split()]) == 0
    require_pushable(load_object(again), again, ROD)


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("faults/bottle.stl", "too tall"),
        ("faults/cereal.stl", "too tall"),
        ("faults/carton-20cm.stl", "too tall"),
        ("faults/card.stl", "missed"),
        ("faults/can.stl", None),
        pytest.param("household/mug.stl", "tips", marks=pytest.mark.long),
    ],
)
def test_real_cases(bring, real_data, file, kind):
    hazard = find_hazard(*bring(trimesh.load_mesh(real_data / file)), ROD)
    assert (hazard and hazard.kind) == kind


def test_eval_and_the_demo_refuse_in_the_same_line_and_make_nothing(bring, tmp_path, capfd):
    obj, folder = bring(box((0.09, 0.09, 0.2)))
    with pytest.raises(InputError, match=r"20\.0 cm tall.*rod of 21 cm.*--lay-flat.*--push-anyway") as refusal:
        require_pushable(obj, folder, ROD)
    evaluation = ["eval", "any", "--out", str(tmp_path / "out")]
    for command in (evaluation, [*evaluation, "--engine", "isaaclab"], ["demo"]):
        assert main([*command, "--object", str(folder)]) == 2
        assert capfd.readouterr().err == f"phys2real: {refusal.value}\n"
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_eval_tries_a_refused_object_when_told_to_or_given_the_advised_rod(bring, tmp_path, capfd):
    _, folder = bring(box((0.09, 0.09, 0.2)))
    (tmp_path / "rod.toml").write_text("[pusher]\nlength = 0.21\n")
    small = {"object": folder, "methods": "dr", "episodes": 1, "seconds": 0.8}
    assert evaluate("any", out=tmp_path / "anyway", push_anyway=True, **small).results[0].episodes == 1
    assert "Warning: thing is 20.0 cm tall" in capfd.readouterr().err
    assert evaluate("any", out=tmp_path / "longer", task=tmp_path / "rod.toml", **small).results[0].episodes == 1
    assert "tall" not in capfd.readouterr().err


def test_accepting_an_object_imports_no_heavy_library():
    code = (
        "import sys; from phys2real.objects import model, pusher, stability;"
        "stability.require_pushable(model.load_object('hammer'), model.find_object('hammer'), pusher.Pusher());"
        "sys.exit(' '.join({'torch', 'trimesh', 'open3d'} & sys.modules.keys()) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
