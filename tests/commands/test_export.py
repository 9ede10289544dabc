"""`export`, on a log folder of the first release and on edited copies. tests/tasks has it on today's logs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from rsl_rl.models import MLPModel
from tensordict import TensorDict

import phys2real
from phys2real import Belief, Controller, InputError
from phys2real.commands.main import main
from phys2real.learning.checkpoint import read_actor
from phys2real.learning.isaaclab_logs import IsaacLabLog
from phys2real.runs.run import Run

PRIOR = Belief((0.0, 0.04), (0.005, 0.014))


@pytest.fixture
def log(released):
    """A log folder that ends with the released run's checkpoint of this phase, after `edit` has changed its configs."""

    def make(phase, edit=lambda env, agent: None):
        folder = Path(shutil.copytree(released / "isaaclab-log", phase))
        shutil.copy(released / "finished-run/checkpoints/teacher.pt", folder / "model_25.pt")
        shutil.copy(released / f"finished-run/checkpoints/{phase}.pt", folder / "model_100.pt")
        opened = IsaacLabLog.open(folder)
        if phase.startswith("dr"):
            opened.agent["obs_groups"]["actor"] = ["policy"]
        edit(opened.env, opened.agent)
        for name, content in (("env", opened.env), ("agent", opened.agent)):
            (folder / f"params/{name}.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        return folder

    return make


def targets(run, method):
    controller = Controller.load(run, PRIOR, method)
    controller.reset((0.5, -0.2, 0))
    return [*controller.step((0.5, 0.2, 1), (0.4, 0.3)), *controller.step((0.51, 0.19, 1.1), (0.43, 0.27))]


@pytest.mark.parametrize(
    ("phases", "methods"),
    [
        (["teacher-noise"], ["privileged", "vlm", "filter"]),
        (["dr-refine"], ["dr"]),
        (["teacher-noise", "students", "dr-refine"], ["privileged", "dr", "vlm", "rma", "fused", "filter"]),
    ],
)
def test_a_run_has_the_methods_that_its_checkpoints_allow_and_gives_their_targets(log, released, phases, methods):
    exported = phys2real.export([log(phase) for phase in phases], out="run")
    assert (exported.methods, exported.warnings) == (methods, [])
    for method in methods:
        assert targets("run", method) == pytest.approx(targets(released / "finished-run", method), abs=2e-4)
    if "fused" not in methods:
        with pytest.raises(InputError, match=f"Choose one of: {', '.join(methods)}"):
            Controller.load("run", PRIOR, "fused")


@pytest.mark.long
def test_an_exported_teacher_is_evaluated_and_completed_by_training(capfd, log, tiny):
    assert main(["export", str(log("teacher-noise")), "--out", "run"]) == 0
    assert "model_100.pt" in capfd.readouterr().out
    assert main(["eval", "run", "--episodes", "2", "--seconds", "1", "--json"]) == 0
    assert len(json.loads(capfd.readouterr().out)["results"]) == 2 * 3

    assert main(["train", "tblock", "--from", "run", "--finetune-iterations", "1", "--out", "whole", *tiny]) == 0
    assert [phase.name for phase in Run.open("whole").info.phases] == [
        "teacher-finetune",
        "students",
        "dr",
        "dr-refine",
    ]


def test_a_stock_actor_with_a_normaliser_acts_as_it_did(log):
    shape = {"hidden_dims": [16, 8, 8], "activation": "elu", "obs_normalization": True}
    folder = log("teacher", lambda env, agent: agent["actor"].update(class_name="MLPModel", **shape))
    obs = TensorDict(policy=torch.randn(64, 29) * 2 + 1, com=torch.rand(64, 2), batch_size=[64])
    noise = {"class_name": "GaussianDistribution"}
    actor = MLPModel(obs, {"actor": ["policy", "com"]}, "actor", 2, distribution_cfg=noise, **shape)
    actor.update_normalization(obs)
    torch.save({"actor_state_dict": actor.state_dict(), "iter": 7}, folder / "model_200.pt")

    exported = read_actor(Run.open(phys2real.export(folder, out="run")), "teacher")
    assert torch.allclose(exported(torch.cat([obs["policy"], obs["com"]], dim=1)), actor(obs), atol=1e-5)


def adding(func, **options):
    return lambda env, agent: env["observations"]["policy"].update(extra={"func": func, **options})


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (adding("isaaclab.envs.mdp.observations:joint_pos"), "cannot observe the term 'policy.extra'"),
        (adding("phys2real.task.observations:true_error"), "cannot observe the term 'policy.extra'"),
        (lambda env, agent: agent["obs_groups"].update(actor=["policy", "true_com"]), "observe the term 'true_com"),
        (adding("phys2real.task.observations:rod_gap", history_length=3), "'policy.extra' has a history"),
        (adding("phys2real.task.observations:rod_gap"), "takes 31 features, and its terms now give 33"),
        (adding("gone:term"), "No module named 'gone'"),
        (lambda env, agent: agent["actor"].update(class_name="RNNModel"), "Only a plain MLP"),
        (lambda env, agent: agent["actor"].update(hidden_dims=[64]), "do not fit together"),
        (lambda env, agent: env.update(outline="0123"), "another outline"),
        (lambda env, agent: env.update(object="moved"), "Give it as --object"),
        (lambda env, agent: env["actions"].update(arm={"class_type": "x:y"}), "other actions"),
        (lambda env, agent: env.pop("task"), "another task"),
    ],
)
def test_a_log_that_cannot_become_a_run_says_why(log, edit, cause):
    with pytest.raises(InputError, match=cause):
        phys2real.export(log("teacher", edit), out="run")
    assert not Path("run").exists()


def test_logs_that_do_not_belong_together_are_refused(log):
    teacher = log("teacher")
    with pytest.raises(InputError, match="each hold another teacher"):
        phys2real.export([teacher, log("students")], out="run")
    with pytest.raises(InputError, match="differ in their rate"):
        phys2real.export([teacher, log("dr", lambda env, agent: env["task"].update(rate=1))], out="run")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_neither_a_config_nor_a_checkpoint_runs_code(log):
    folder = log("teacher")
    with (folder / "params/env.yaml").open("a") as config:
        config.write("extra: !!python/object/apply:os.mkdir [ran]\n")
    torch.save({"actor_state_dict": Payload(), "iter": 1}, folder / "model_200.pt")
    with pytest.raises(InputError, match="holds more than weights"):
        phys2real.export(folder, out="run")
    assert phys2real.export(folder / "model_25.pt", out="run").checkpoints == [folder / "model_25.pt"]
    assert not Path("ran").exists()
