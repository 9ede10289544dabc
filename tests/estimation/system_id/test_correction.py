"""The learned correction and the test for a pull, on a cable that is simulated here from the balance of forces."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from phys2real.commands.main import main
from phys2real.core.logs.reading import read_log
from phys2real.estimation.system_id.analysis import analyse
from phys2real.estimation.system_id.checks import compare_with_training
from phys2real.estimation.system_id.replay import ReplayModel
from phys2real.estimation.system_id.twin import Twin, read_twin
from phys2real.evaluation.logged_trials import open_setup
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import cross, length, rotate, to_base_frame, to_object_frame
from phys2real.objects.feet import Mechanics
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.sim.servo import PATH_SEGMENTS
from phys2real.task.twin import LearnedCorrection

COM = np.array([0.01, 0.03])
RADIUS = 0.075
PULL = np.array([0.25, -0.2])


def pushed_against(pull, outline, pose, rod, move):
    """The pose after a small move of a rod that sticks. The table's friction must balance the rod and the pull."""
    distance, outward = signed_distance(outline, to_object_frame(rod, pose))
    if distance >= 0.01:
        return pose
    inward = -rotate(outward, pose[2])
    move = move + inward * (0.01 - distance - move @ inward)
    centre = to_base_frame(COM, pose)
    lever = centre - (rod + distance * inward)
    turn = 0.0
    for _ in range(8):
        shift = move + turn * np.array([-lever[1], lever[0]])
        size = np.hypot(length(shift), RADIUS * turn)
        turn = (size * cross(lever, pull) - cross(lever, move)) / (RADIUS**2 + lever @ lever)
    return np.append(centre + shift - rotate(COM, pose[2] + turn), pose[2] + turn)


def write_log(path, pull, seed):
    """Strokes of 5 cm, straight at the outline from all sides, each as an episode of its own."""
    random = np.random.default_rng(seed)
    outline = np.array(ConfiguredRun.open("tblock").obj.outline)
    rows = []
    for episode in range(36):
        pose = np.array([0.5, 0.0, random.uniform(-np.pi, np.pi)])
        start, end = outline[[edge := random.choice([0, 1, 4, 4, 7]), (edge + 1) % 8]]
        normal = rotate((end - start) / length(end - start), np.pi / 2)
        rod = to_base_frame(start + (end - start) * random.uniform(0.2, 0.7) - 0.02 * normal, pose)
        move = 0.001 * rotate(normal, pose[2])
        for step in range(61):
            if step % 5 == 0:
                rows.append([episode, 0.01 * step, *(pose + random.normal(0, (2e-4, 2e-4, 2e-3))), *rod])
            rod = rod + move
            pose = pushed_against(pull, outline, pose, rod, move)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [["episode", "t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y"], *rows]
        )
    return path


@pytest.fixture(scope="module")
def cable_twin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cable")
    assert main(["fit", "tblock", str(write_log(folder / "log.csv", PULL, 0)), "--out", str(folder / "twin.json")]) == 0
    return read_twin(folder / "twin.json", ConfiguredRun.open("tblock").obj)


def test_a_correction_is_kept_for_a_cable_and_the_com_is_found_beside_it(cable_twin):
    assert cable_twin.prediction.correction.is_kept and cable_twin.prediction.correction.error_share < 0.5
    assert cable_twin.learned_correction is not None
    assert (cable_twin.com_x.mean, cable_twin.com_y.mean) == pytest.approx(COM, abs=0.004)


def test_without_a_cable_it_is_declined(cli, tmp_path):
    twin = cli("fit", "tblock", write_log(tmp_path / "log.csv", 0 * PULL, 1), "--out", "twin.json")
    assert twin["learned_correction"] is None and not twin["prediction"]["correction"]["is_kept"]


def test_training_in_the_twin_pushes_as_its_replay_does_and_leaves_the_rod_touching(cable_twin, device):
    run = ConfiguredRun.open("tblock")
    settings = cable_twin.settings(run.settings, run.obj)
    env = PlanarEnv(PushTask(run.obj, settings, 64, device), 99)
    command, paths = env.task.command, torch.zeros(64, PATH_SEGMENTS + 1, 2, device=device)
    env.task.command = lambda state, action: paths.copy_(command(state, action))
    outline = np.array(run.obj.outline)
    conditions = env.task.conditions
    assert (conditions.feet.cpu() == torch.tensor(cable_twin.feet)).all(dim=2).all(dim=1).any()
    changes = []
    for _ in range(6):
        before, rod = (values.cpu().numpy().copy() for values in (env.state.truth.pose, env.state.rod))
        *_, dones, _ = env.step(torch.as_tensor(rotate(before[:, :2] - rod, -before[:, 2]) * 20, device=device))
        for row in np.flatnonzero(dones.cpu() == 0)[:16]:
            last = torch.cat([env.state.truth.pose[row], env.state.rod[row]]).cpu().numpy()
            path = to_object_frame(paths[row].cpu().numpy(), before[row])[None]
            plain = ReplayModel(
                run.obj, 0.01, Mechanics(*(values[[row]].cpu().numpy() for values in conditions.mechanics))
            )
            corrected = plain._replace(correction=cable_twin.learned_correction).push(before[[row]], path)[0, 0]
            assert last[:3] == pytest.approx(corrected, abs=0.002)
            assert signed_distance(outline, to_object_frame(last[3:], last[:3])).distance > 0.008
            changes.append(abs(corrected - plain.push(before[[row]], path)[0, 0])[2])
    assert max(changes) > 0.03 and min(changes) < 1e-6  # what is not pushed is not corrected


def test_a_correction_with_a_weight_missing_is_refused(cable_twin):
    weights = cable_twin.learned_correction.model_dump()
    with pytest.raises(ValidationError, match="incomplete"):
        LearnedCorrection(**weights | {"scale": weights["scale"][1:]})


def test_a_twin_carries_the_weight_into_the_ranges(cable_twin, tblock):
    base = ConfiguredRun.open("tblock").settings
    weighed = Twin(**cable_twin.model_dump() | {"mass_times_friction": {"mean": 0.5, "sigma": 0.03}})
    for twin in (weighed, weighed.model_copy(update={"mass": 1.0})):
        ranges = twin.settings(base, tblock).randomisation
        assert tblock.mass * np.mean(ranges.mass_scale) * np.mean(ranges.table_friction) == pytest.approx(0.5)
    assert np.mean(ranges.table_friction) == pytest.approx(0.5)


def test_diagnose_names_the_cable_unless_the_run_was_trained_with_it(cable_twin, tmp_path):
    setup = open_setup("tblock")
    episodes = read_log(write_log(tmp_path / "log.csv", PULL, 2), setup.obj.gyration_radius).episodes
    analysis = analyse(episodes, setup)
    assert analysis.contact.pull.mean == pytest.approx(length(PULL), rel=0.25)
    for settings, is_out in ((setup.settings, True), (cable_twin.settings(setup.settings, setup.obj), False)):
        found = compare_with_training(analysis, [], replace(setup, settings=settings))
        assert [each.is_out for each in found if each.name == "steady pull"] == [is_out]


def test_with_too_few_pushes_no_correction_is_tried_and_fit_warns_of_the_cable(cli, tmp_path):
    log = write_log(tmp_path / "log.csv", PULL, 3)
    log.write_text("".join(log.read_text().splitlines(keepends=True)[: 1 + 13 * 12]))
    twin = cli("fit", "tblock", log, "--out", "twin.json")
    assert twin["prediction"]["correction"] is None
    assert "Something pulls the object" in " ".join(twin["warnings"])
