import math
from contextlib import nullcontext

import manifold3d
import mujoco
import numpy as np
import pytest
import shapely
import trimesh
from trimesh.creation import box, revolve

from phys2real import Controller, InputError
from phys2real.control.scenarios import choose_scenarios
from phys2real.evaluation.trials import run_trials, standard_trials
from phys2real.hardware.cell import read_cell
from phys2real.objects.contact_outline import LEAST_BLADE, as_met_by
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.model import (
    ASSETS,
    USD_FILE,
    find_object,
    flat_object,
    load_object,
    outline_digest,
    read_colliders,
)
from phys2real.objects.printed_foot import printed_foot
from phys2real.objects.pusher import FOOT_THICKNESS, TIP_CLEARANCE, Pusher
from phys2real.objects.rocking import steady_speed
from phys2real.objects.stability import FORCE_LIMIT, find_hazard
from phys2real.objects.vessels import open_cavity
from phys2real.runs.compatibility import hazard_in_task
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.mujoco_world import MujocoWorld
from phys2real.sim.world import WorldSetup

FOOT = Pusher(kind="foot")


def cone(base, rim, height):
    return revolve([(0, 0), (base, 0), (rim, height), (0, height)], sections=32)


def open_vessel(height=0.1, is_open=True):
    """A wall of 4 mm and of radius 46 mm, on a base of 30 mm with a rounded heel."""
    heel = [(0.03 + 0.016 * math.sin(angle), 0.016 * (1 - math.cos(angle))) for angle in np.linspace(0, math.pi / 2, 6)]
    lid = [(0.042, height)] if is_open else [(0.0, height), (0.0, height - 0.004), (0.042, height - 0.004)]
    return revolve([(0, 0), *heel, (0.046, height), *lid, (0.042, 0.016), (0.03, 0.006), (0, 0.006)], sections=32)


def with_handle(body, start, end, heights):
    """The body, with a flat handle along +x."""
    handle = box(bounds=[(start, -0.005, heights[0]), (end, 0.005, heights[1])])
    return trimesh.boolean.union([body, handle])


MESHES = {
    "cup": lambda: revolve([(0, 0), (0.032, 0), (0.046, 0.09), (0.043, 0.09), (0.03, 0.005), (0, 0.005)], sections=32),
    "funnel": lambda: cone(0.025, 0.07, 0.11),
    "mug": lambda: with_handle(cone(0.04, 0.04, 0.09), 0.03, 0.08, (0.03, 0.07)),
    "beaker": lambda: with_handle(open_vessel(), 0.043, 0.08, (0.03, 0.08)),
    "bottle": lambda: revolve([(0, 0), (0.031, 0), (0.034, 0.003), (0.034, 0.14), (0.014, 0.2), (0, 0.2)], sections=32),
    "carton": lambda: box((0.055, 0.16, 0.25)),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, without_pictures):
    """The object folder of each of `MESHES`, in the mesh's own frame."""
    made = {}
    for name, mesh in MESHES.items():
        made[name] = folder = tmp_path_factory.mktemp(name)
        mesh().export(folder / "given.stl")
        import_mesh(folder / "given.stl", folder, name, 0.3, units="m", up="z", keep_frame=True)
    return made


def solid(mesh):
    return manifold3d.Manifold(manifold3d.Mesh64(np.array(mesh.vertices), np.array(mesh.faces, np.uint64)))


def first_contact(is_touching):
    """The distance from the origin at which a pusher that comes from afar first touches, by bisection."""
    near, far = 0.0, 0.2
    while far - near > 1e-4:
        middle = (near + far) / 2
        near, far = (middle, far) if is_touching(middle) else (near, middle)
    return far


@pytest.mark.parametrize("name", ["cup", "funnel", "mug"])
@pytest.mark.parametrize("bearing", [0.0, 1.3, 3.0])
def test_the_disc_stops_at_the_outline_where_the_printed_foot_stops_at_the_mesh(folders, name, bearing):
    obj = as_met_by(load_object(folders[name]), folders[name], FOOT)
    body = solid(MESHES[name]())
    foot = solid(printed_foot(FOOT.shape)).scale((1e-3, 1e-3, -1e-3)).translate((0, 0, FOOT.length + TIP_CLEARANCE))
    way = np.array([math.cos(bearing), math.sin(bearing)])
    real = first_contact(lambda distance: not (body ^ foot.translate((*distance * way, 0))).is_empty())
    outline = shapely.Polygon(obj.outline)
    planar = first_contact(lambda distance: outline.distance(shapely.Point(distance * way)) < FOOT.radius)
    assert planar == pytest.approx(real, abs=0.0012)


def test_the_outline_of_a_prism_and_that_for_a_rod_are_the_stored_ones(folders, tblock):
    assert as_met_by(tblock, find_object("tblock"), FOOT) == tblock
    mug = load_object(folders["mug"])
    assert as_met_by(mug, folders["mug"], Pusher()) == mug


def test_a_mug_keeps_its_identity_and_its_yaw_under_the_foot(folders):
    with_rod, with_foot = (
        Controller.load("any", object=folders["mug"], pusher=kind, push_anyway=True).run for kind in ("rod", "foot")
    )
    assert max(with_foot.obj.outline)[0] < max(with_rod.obj.outline)[0] - 0.015
    assert outline_digest(with_foot.obj) == outline_digest(with_rod.obj)
    assert with_foot.scene.equal_yaws == 1


def test_a_cameras_new_outline_does_not_bring_back_a_known_overhang(folders):
    controller = Controller.load("any", object=folders["cup"], pusher="foot")
    base = shapely.Polygon(controller.run.obj.outline)
    seen = shapely.Polygon(controller.run.obj.stored_outline).buffer(0.001, join_style="mitre")
    controller.set_outline(seen.union(shapely.box(0.0, -0.01, 0.09, 0.01)).exterior.coords[:-1])
    outline = shapely.Polygon(controller.run.obj.outline)
    assert outline.bounds[:2] == pytest.approx(base.bounds[:2], abs=0.001)
    assert outline.bounds[2] == pytest.approx(0.09, abs=0.001)


def test_the_colliders_leave_room_for_the_foot_under_a_handle(folders):
    slab = manifold3d.Manifold.cube((1, 1, TIP_CLEARANCE + FOOT_THICKNESS)).translate((-0.5, -0.5, 0))
    hulls = [manifold3d.Manifold.hull_points(corners) for corners in read_colliders(folders["mug"] / USD_FILE)]
    assert max((hull ^ slab).bounding_box()[3] for hull in hulls) < 0.04 + LEAST_BLADE


def test_the_colliders_have_the_upright_wall_above_a_rounded_heel_where_the_foot_meets_it(folders):
    hulls = [manifold3d.Manifold.hull_points(corners) for corners in read_colliders(folders["beaker"] / USD_FILE)]
    body = manifold3d.Manifold.batch_boolean(hulls, manifold3d.OpType.Add)
    edge = TIP_CLEARANCE + FOOT_THICKNESS
    below, above = (math.sqrt(body.slice(edge + step).area() / math.pi) for step in (-0.001, 0.0005))
    assert above == pytest.approx(0.046, abs=0.001)
    assert (above - below) / 0.0015 < 0.15


def test_an_open_vessels_com_is_drawn_only_where_its_contents_can_put_it(folders):
    beaker = load_object(folders["beaker"])
    region, empty = shapely.Polygon(beaker.com_region).buffer(1e-4), np.array(beaker.centroid[:2])
    with_water = [empty / (1 + water) for water in (0.0, 1.0, 10.0)]
    with_spoon = [0.9 * empty + 0.1 * np.array(place) for place in ((0.04, 0), (-0.04, 0), (0, 0.04))]
    assert region.covers(shapely.MultiPoint(with_water + with_spoon))
    assert shapely.Point(0, 0).buffer(0.015).covers(region)


@pytest.mark.parametrize(
    ("mesh", "is_vessel"),
    [
        (open_vessel(), True),
        (open_vessel(is_open=False), False),
        (open_vessel(height=0.045), False),
        (cone(0.04, 0.04, 0.1), False),
        (trimesh.creation.annulus(0.01, 0.04, segment=[(0, 0, 0), (0, 0, 0.1)]), False),
    ],
    ids=["beaker", "closed jar", "dish", "solid", "drilled block"],
)
def test_what_can_hide_a_weight_is_not_taken_for_a_vessel(mesh, is_vessel):
    assert (open_cavity(mesh.triangles, mesh.center_mass) is not None) == is_vessel


def upright_can(radius, height):
    return flat_object("can", shapely.Point(0, 0).buffer(radius, quad_segs=8).exterior.coords[:-1], height, 0.2)


@pytest.mark.parametrize(("share", "topples"), [(1.0, False), (2.8, True)])
def test_a_slender_can_stays_up_at_its_steady_speed_but_not_at_that_of_a_box(share, topples):
    speed = share * steady_speed(upright_can(0.025, 0.2), FOOT)
    model = mujoco.MjModel.from_xml_string(
        """<mujoco><option cone="elliptic" impratio="3" integrator="implicitfast"/><worldbody>
        <geom type="plane" size="1 1 1" friction="0.7"/>
        <body pos="-0.06 0 0"><joint type="slide" axis="1 0 0" damping="400"/>
        <geom type="cylinder" size="0.03" fromto="0 0 0.003 0 0 0.02" mass="2" friction="0.12" priority="1"/></body>
        <body pos="0 0 0.1"><freejoint/><geom type="cylinder" size="0.025 0.1" friction="0.7"/>
        <inertial pos="0.005 0.009 0" mass="0.2" diaginertia="7e-4 7e-4 6e-5"/></body></worldbody></mujoco>"""
    )
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data, 300)
    data.qfrc_applied[0] = 400 * speed
    mujoco.mj_step(model, data, round(0.2 / speed / model.opt.timestep))
    assert (data.qpos[3] < 0.05) == topples


def test_a_long_rod_pushes_a_slender_can_as_slowly_as_the_foot_and_a_stout_one_at_full_speed():
    slender, stout, rod = upright_can(0.025, 0.2), upright_can(0.033, 0.11), Pusher(length=0.21)
    assert steady_speed(slender, rod) == steady_speed(slender, FOOT)
    assert steady_speed(stout, rod) > 0.1


def test_a_can_that_the_slowest_push_may_rock_over_is_refused_and_the_foot_is_not_named():
    can = upright_can(0.016, 0.2)
    assert find_hazard(can, None, FOOT).kind == "tips"
    assert 'kind = "foot"' not in str(find_hazard(can, None, Pusher()))


@pytest.mark.parametrize(("name", "is_safe"), [("cup", True), ("bottle", True), ("carton", True), ("funnel", False)])
def test_a_refusal_names_the_foot_only_if_it_would_be_accepted(folders, name, is_safe):
    with pytest.raises(InputError) as refusal:
        Controller.load("any", object=folders[name])
    assert ('kind = "foot"' in str(refusal.value)) == is_safe
    assert (find_hazard(load_object(folders[name]), folders[name], FOOT) is None) == is_safe


@pytest.mark.parametrize("height", [0.002, 0.29])
def test_the_foot_is_not_named_for_what_is_too_flat_or_too_tall_for_it(height):
    block = flat_object("block", shapely.box(-0.1, -0.1, 0.1, 0.1).exterior.coords[:-1], height, 0.2)
    assert "foot" not in str(find_hazard(block, None, Pusher()))


@pytest.mark.parametrize("name", ["cup", "funnel"])
@pytest.mark.slow
def test_the_verdict_with_the_foot_is_borne_out_in_mujoco(folders, name):
    run = ConfiguredRun.open("any").with_object(folders[name]).with_settings(pusher=FOOT)
    scenarios = choose_scenarios(run.obj)
    trials = standard_trials(run, scenarios, 4, seed=0)
    world = MujocoWorld(WorldSetup.drawn([(run.obj, folders[name])], run.settings, trials, (), [()] * 4))
    list(
        run_trials(run, scenarios, ["dr"], trials, engine=lambda _: nullcontext(world), steps=20, seed=0, device="cpu")
    )
    assert (hazard_in_task(run) is not None) == (np.degrees(world.greatest_tilt.max()) > 5) == (name == "funnel")


@pytest.mark.parametrize(("share", "topples"), [(1.0, False), (2.0, True)])
def test_a_tall_box_survives_a_sudden_stop_at_its_steady_speed_but_not_at_twice_that(share, topples):
    corners = shapely.box(-0.025, -0.08, 0.025, 0.08).exterior.coords[:-1]
    carton = flat_object("carton", corners, 0.26, 0.3, shapely.box(-0.012, -0.03, 0.012, 0.03).exterior.coords[:-1])
    moments = " ".join(str(0.3 * moment) for moment in np.diag(carton.unit_inertia))
    model = mujoco.MjModel.from_xml_string(
        f"""<mujoco><option cone="elliptic" timestep="0.001"/><worldbody><geom type="plane" size="1 1 1"/>
        <body pos="0 0 0.13"><freejoint/><geom type="box" size="0.025 0.08 0.13"/>
        <inertial pos="0.012 0 0" mass="0.3" diaginertia="{moments}"/></body></worldbody></mujoco>"""
    )
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data, 500)
    data.qvel[0] = share * steady_speed(carton, FOOT)
    mujoco.mj_step(model, data, 2000)
    assert (data.qpos[2] < 0.1) == topples


def test_only_a_tall_object_is_pushed_slowly(folders):
    def longest_step(obj):
        controller = Controller.load("any", object=obj, pusher="foot")
        controller.reset((0.5, -0.2, 0.0))
        return math.dist(controller.step((0.5, 0.2, 0.0), (0.4, -0.2)), (0.4, -0.2)) / controller.period

    steady = steady_speed(load_object(folders["carton"]), FOOT)
    assert longest_step(folders["carton"]) == pytest.approx(steady, rel=0.01)
    assert longest_step(folders["carton"]) < 0.09 < longest_step("tblock")


def test_the_shipped_foot_is_one_solid_that_fits_the_flange_and_is_stiff():
    mesh = trimesh.load_mesh(ASSETS / "foot.stl")
    assert mesh.is_volume and mesh.body_count == 1
    assert mesh.volume == pytest.approx(printed_foot(FOOT.shape).volume, rel=1e-5)
    assert mesh.extents == pytest.approx((63, 63, 1000 * FOOT.length))
    printed = solid(mesh)
    _, *holes = sorted(map(shapely.Polygon, printed.slice(4.0).to_polygons()), key=lambda ring: -ring.area)
    assert [math.hypot(*hole.centroid.coords[0]) for hole in holes] == pytest.approx([25.0] * 4, abs=0.01)
    assert all(hole.covers(hole.centroid.buffer(3.1)) for hole in holes)

    # A cantilever of printed PLA, in newtons and millimetres. Its layers part at about 25 MPa.
    heights = np.arange(8.5, 300.0)
    radii = np.sqrt([printed.slice(height).area() / math.pi for height in heights])
    moments, second_moments = FORCE_LIMIT * (300 - heights), math.pi * radii**4 / 4
    assert np.sum(moments * (300 - heights) / (3000 * second_moments)) < 3.0
    assert np.max(moments * radii / second_moments) < 25 / 5


def test_a_cell_with_the_foot_needs_no_payload_and_refuses_a_rods_radius(tmp_path):
    cell = tmp_path / "cell.toml"
    text = 'table_height = 0.0\n[tracker]\nkind = "udp"\n[pusher]\nkind = "foot"\n'
    cell.write_text(text)
    bolts = 0.02
    assert read_cell(cell).payload.mass == pytest.approx(1.24e-6 * printed_foot(FOOT.shape).volume + bolts, abs=0.005)
    cell.write_text(f"{text}radius = 0.01\nlength = 0.12\n")
    with pytest.raises(InputError, match="leave out radius and length"):
        read_cell(cell)


@pytest.mark.parametrize("given", [{"pusher": "paddle"}, {"pusher": 3}, {"pusher": "foot", "pusher_radius": 0.01}])
def test_an_unusable_pusher_is_refused(given):
    with pytest.raises(InputError, match=r"rod, foot, hand|from 0\.018"):
        Controller.load("any", object="tblock", **given)
