import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st

from phys2real import Controller
from phys2real.commands.main import main
from phys2real.core.files import write_json
from phys2real.estimation.pushes import Pushes
from phys2real.estimation.system_id.twin import QUANTITIES, CrossValidation, PredictionErrors, Twin, read_twin
from phys2real.evaluation.final_evaluation import comparison_grid
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.grid import run_grid
from phys2real.evaluation.reports.system_id import twin_summary
from phys2real.geometry.offsets import with_offset, without_offset
from phys2real.objects.model import outline_digest
from phys2real.objects.pusher import Pusher
from phys2real.runs.run import ConfiguredRun
from phys2real.task.sampling import Sampler
from phys2real.task.settings import Area, Randomisation, TaskSettings, Tolerances
from phys2real.task.workspace import Workspace

FINE_TUNING = ["--finetune-iterations=1", "--student-iterations=1", "--num-envs=16", "--episodes=4", "--no-verify"]
FAILURE = {"start": (0.7, 0.1, 2.0), "goal": (0.5, -0.2, 0.0), "rod": (0.55, 0.25)}


def twin_of(obj, failures=(), **means):
    measured = {name: {"mean": mean, "sigma": 0.001} for name, mean in means.items()}
    return Twin(object=obj.name, outline=outline_digest(obj), failures=failures, **measured)


@given(st.tuples(*[st.floats(-3, 3)] * 3), st.tuples(*[st.floats(-0.2, 0.2)] * 5))
def test_an_offset_is_two_rigid_transforms_and_comes_off_again(pose, offset):
    def matrix(x, y, yaw):
        return np.array([[np.cos(yaw), -np.sin(yaw), x], [np.sin(yaw), np.cos(yaw), y], [0, 0, 1]])

    tracked = with_offset(np.array(pose), np.array(offset))
    assert matrix(*tracked) == pytest.approx(matrix(*offset[:2], 0) @ matrix(*pose) @ matrix(*offset[2:]))
    assert without_offset(torch.tensor(tracked), torch.tensor(offset)).numpy() == pytest.approx(pose, abs=1e-6)


@given(st.fixed_dictionaries({}, optional={name: st.floats(*bounds) for name, (_, *bounds) in QUANTITIES.items()}))
def test_any_twin_gives_a_world_that_can_be_drawn_from(tblock, means):
    settings = twin_of(tblock, [FAILURE], **means).settings(TaskSettings(), tblock)
    drawn = Sampler(tblock, settings, torch.Generator().manual_seed(0)).draw(16)
    assert all(values.isfinite().all() for values in vars(drawn).values())
    assert shapely.contains_xy(shapely.Polygon(tblock.support).convex_hull, *drawn.com.numpy().T).all()


def test_training_is_drawn_around_the_twin_and_also_from_its_failures(tblock):
    twin = twin_of(tblock, [FAILURE], pose_latency=0.25, offset_x=0.01, com_x=0.05, com_y=0.07)
    settings = twin.settings(TaskSettings(), tblock)
    drawn = Sampler(tblock, settings, torch.Generator().manual_seed(0)).draw(4000)
    assert [drawn.pose_latency.min(), drawn.pose_latency.max()] == pytest.approx([0.22, 0.28], abs=0.001)
    assert drawn.offset.mean(dim=0) == pytest.approx([0.01, 0, 0, 0, 0], abs=1e-4)
    assert (drawn.com[:, 0] > 0.039).double().mean() == pytest.approx(0.5, abs=0.03)
    is_near = (drawn.start - torch.tensor(FAILURE["start"])).abs().le(torch.tensor([0.02, 0.02, 0.2])).all(dim=1)
    assert is_near.double().mean() == pytest.approx(0.25, abs=0.03)
    assert settings.randomisation.rod_friction == Randomisation().rod_friction


@pytest.mark.parametrize(("kind", "size"), [("pose_latency", 0.2), ("offset", 0.012), ("marker", 0.012)])
def test_fit_recovers_what_was_planted_and_predicts_unseen_pushes_better(cli, planted, kind, size):
    log, plan = planted(kind, size, seconds=40)
    twin = cli("fit", "tblock", log, "--out", "new/twin.json")
    offset = [twin[name]["mean"] for name in ("offset_x", "offset_y", "marker_x", "marker_y", "marker_yaw")]
    assert offset == pytest.approx(plan.offset(), abs=0.002)
    assert twin["pose_latency"]["mean"] == pytest.approx(0.2 if kind == "pose_latency" else 0.02, abs=0.04)
    assert twin["prediction"]["after"]["position_mean"] < 0.7 * twin["prediction"]["before"]["position_mean"]
    assert json.loads(Path("new/twin.json").read_text())["com_y"] == twin["com_y"]


@pytest.mark.parametrize("is_dense", [True, False])
def test_identify_and_fit_cut_a_clean_log_into_the_same_pushes(cli, planted, monkeypatch, is_dense):
    made = []
    make = Pushes.of

    def remembered(*arguments):
        made.append(make(*arguments))
        return made[-1]

    log, _ = planted(is_dense=is_dense)
    monkeypatch.setattr(Pushes, "of", remembered)
    cli("identify", "tblock", log)
    twin = cli("fit", "tblock", log, "--out", "twin.json")
    identified, fitted = made[:2]
    assert len(identified) > 15
    assert fitted.motion == pytest.approx(identified.motion, abs=1e-12)
    # `fit` takes the rod's path as much earlier as it finds the poses to be late, and the rod moves at up to 0.1 m/s.
    assert fitted.path == pytest.approx(identified.path, abs=0.1 * abs(twin["pose_latency"]["mean"]) + 0.002)


def test_training_takes_the_twins_rod_and_keeps_all_that_it_did_not_measure(tblock):
    base = TaskSettings(
        rate=2.0,
        window=5,
        pusher=Pusher(radius=0.008, length=0.2),
        workspace=Workspace(inner=0.33),
        starts=Area(reach=(0.5, 0.6)),
        goals=Area(yaw=(0.0, 1.0)),
        tolerances=Tolerances(success=(0.02, 0.2)),
        randomisation=Randomisation(mass_scale=(0.5, 2.0)),
    )
    twin = twin_of(tblock)
    assert twin.settings(base, tblock) == base
    with_rod = twin.model_copy(update={"pusher_radius": 0.005}).settings(base, tblock)
    assert with_rod == base.model_copy(update={"pusher": Pusher(radius=0.005, length=0.2)})


def test_a_twin_of_format_1_leaves_the_rod_as_it_is(released, tblock):
    twin = read_twin(released / "twin.json", tblock)
    base = TaskSettings(pusher=Pusher(radius=0.004))
    assert twin.pusher_radius is None
    assert twin.settings(base, tblock).pusher == base.pusher


def test_an_offset_seen_at_one_yaw_gets_a_warning(cli):
    t = np.arange(0, 10, 0.05)
    rod_y = 0.35 - 0.03 * t + 0.012 * np.sin(2 * t)
    object_y = np.minimum(0.2, rod_y - 0.11) + 0.008  # the T's bar ends 10 cm from its origin, and the rod is 1 cm
    rows = np.column_stack([t, 0.5 + 0 * t, object_y, 0 * t, 0.5 + 0 * t, rod_y])
    np.savetxt("log.csv", rows, "%.5f", ",", header="t,object_x,object_y,object_yaw,pusher_x,pusher_y", comments="")
    twin = cli("fit", "tblock", "log.csv", "--out", "twin.json")
    assert twin["offset_y"]["mean"] + twin["marker_y"]["mean"] == pytest.approx(0.008, abs=0.002)
    assert any("other yaws" in text for text in twin["warnings"])


def test_what_training_cannot_follow_is_said(tblock):
    twin = twin_of(tblock, pose_latency=0.8, command_latency=0.1, com_x=0.0, com_y=0.4)
    latency, com = twin.cuts(TaskSettings(), tblock)
    assert ("from 0.80 s to one period" in latency, "moved inwards" in com) == (True, True)


def test_fit_leads_with_how_the_twin_predicts_and_takes_the_object_from_the_folder(capfd, checkout, tmp_path):
    deployment = checkout / "tests/released/format-2/deployment-obstacles"
    assert main(["fit", "any", str(deployment), "--out", str(tmp_path / "twin.json")]) == 0
    printed = capfd.readouterr().out
    tested = json.loads((tmp_path / "twin.json").read_text())["prediction"]
    first, _, headings, *_ = printed.splitlines()
    assert first.startswith("The twin of plate, fitted to 1 attempt,") and headings.startswith("Parameter")
    assert f"closer on {tested['better']} of {tested['pushes']}" in first and "cannot tell" not in printed
    assert f"train {deployment / 'object'} --from any" in printed and "--engine planar --no-verify" in printed


@pytest.mark.parametrize(
    ("better", "verdict"), [(10, "pushes better"), (9, "clearly better or worse"), (2, "pushes worse")]
)
def test_a_twin_is_called_better_only_beyond_chance(better, verdict):
    """Of 12 tosses of a coin, 10 or more alike have a chance of 3.9%, and 9 or more of 14.6%."""
    errors = PredictionErrors(position_median=0.001, position_mean=0.001, yaw_median=0.01, yaw_mean=0.01)
    tested = CrossValidation(pushes=12, before=errors, after=errors, better=better)
    assert f"{verdict} than" in twin_summary(Twin(object="plate", outline="", prediction=tested), 3)


def test_on_real_pushes_the_twin_beats_the_default(cli, real_data):
    cli("import", real_data / "pushes/triangle.stl", "--mass", 1.518, "--keep-frame", "--out", "triangle")
    twin = cli("fit", "triangle", real_data / "pushes/feet_narrow.csv", "--pusher-radius", 0.001, "--out", "twin.json")
    prediction = twin["prediction"]
    assert prediction["after"]["position_median"] < 0.5 * prediction["before"]["position_median"]
    assert (prediction["pushes"], twin["pose_latency"], twin["warnings"]) == (50, None, [])
    stored = json.loads(Path("twin.json").read_text())
    assert (stored["format_version"], stored["pusher_radius"]) == (2, 0.001)


@pytest.mark.long
def test_fine_tuning_in_a_twin_corrects_the_tracker_and_is_compared_with_the_old_run(cli, run_copy, tblock):
    write_json(Path("twin.json"), twin_of(tblock, [FAILURE], offset_x=0.04).model_dump())
    found = cli("train", "tblock", "--from", run_copy, "--twin", "twin.json", "--out", "new", *FINE_TUNING)
    counts = {each["world"]: (each["old"]["successes"], each["new"]["successes"]) for each in found["comparison"]}
    assert list(counts) == ["twin", "twin, logged failures", "default"]
    assert (counts["twin"][0] < counts["twin"][1], counts["default"][0] > counts["default"][1]) == (True, True)
    assert "Compared with the run that it came from" in Path(found["report"]).read_text()
    assert "In the default world, the new run succeeded in " in found["summary"]

    old, new = (Controller.load(run, method="vlm") for run in (run_copy, "new"))
    for controller in (old, new):
        controller.reset(goal=(0.5, -0.2, 0.0))
    assert new.step((0.54, 0.2, 1.0), (0.5, 0.32)) == pytest.approx(old.step((0.5, 0.2, 1.0), (0.5, 0.32)), abs=0.005)

    pairings = Findings(
        run_grid(comparison_grid(ConfiguredRun.open(run_copy), ConfiguredRun.open("new"), 32))
    ).comparison
    assert (pairings["twin"].verdict, pairings["default"].verdict) == ("better", "REGRESSION")

    # The new run stands alone, and refuses to carry on in another twin.
    shutil.rmtree(run_copy)
    assert cli("train", "tblock", "--out", "new", "--resume", *FINE_TUNING)["comparison"] == found["comparison"]
    write_json(Path("twin.json"), twin_of(tblock, offset_x=0.01).model_dump())
    assert "another twin" in cli("train", "tblock", "--twin", "twin.json", "--out", "new", "--resume", status=2)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"outline": "0", "object": "spanner"}, "another object, 'spanner'"),
        ({"pose_latency": {"mean": 250, "sigma": 8}}, "pose_latency must be from -2 to 2"),
        ({"pusher_radius": 5}, "pusher_radius"),
        ({"latency": 0.1}, "latency"),
        ({"format_version": 99}, "pgrade"),
    ],
)
def test_a_bad_twin_is_refused_before_any_training(cli, tblock, change, complaint):
    Path("twin.json").write_text(json.dumps(twin_of(tblock).model_dump() | change))
    assert complaint in cli("train", "tblock", "--from", "tblock", "--twin", "twin.json", status=2)
    assert not Path("runs").exists()
