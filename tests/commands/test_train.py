"""Training in a task of one's own."""

import json
import os
import shutil
import struct
from pathlib import Path

import pytest
import torch

import phys2real
from phys2real import Controller, InputError
from phys2real.commands.main import main
from phys2real.commands.train import TrainConfig
from phys2real.hardware.cell import EXAMPLE_CELL
from phys2real.learning.checkpoint import read_checkpoint
from phys2real.learning.training_options import TrainingOptions
from phys2real.objects.model import load_object
from phys2real.runs.run import Run
from phys2real.sim.engines import open_engine

TERMS = """
    import torch
    from phys2real import mirrored

    def radius(scene, state): return scene.pusher_radius / 0.01
    def raises(scene, state): return state.rod_speed
    def matrix(scene, state): return state.rod
    def mask(scene, state): return state.gap < 0
    def nan(scene, state): return state.gap * torch.nan
    def cheats(scene, state): return state.truth.conditions.com
    def told(scene, state): return state.com
    def frozen(scene, state): return state.gap * state.gap[0].item()
    def of_env(env): return env.state.gap
    @mirrored(-1)
    def miscounted(scene, state): return state.rod_in_object
"""


@pytest.fixture(autouse=True)
def mine(own_module):
    own_module("mine", TERMS)


def plan(obj, parent=None, twin=None, **options):
    config = TrainConfig((obj.name,), **options)
    return config.plan([obj], parent, twin, on_cuda=False, versions={}, cell=config.cell_changes())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_training_takes_the_settings_of_a_task_with_several_objects_and_says_what_the_list_is_for(checkout, capsys):
    Path("task.toml").write_text("rate = 2\n" + (checkout / "examples/tidy.toml").read_text())
    task = plan(load_object("tblock"), task=Path("task.toml")).task
    assert (task.settings.rate, task.protocol.objects) == (2, ())
    assert "give the same --task to `eval`" in capsys.readouterr().err


@pytest.mark.slow
def test_train_then_fine_tune_then_evaluate(capfd, brief):
    assert main(["train", "hammer", "--rate", "1", "--max-step", "0.03", "--json", *brief]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["run"] == "runs/hammer"
    assert "teacher-noise (planar) 1/1" in printed.err
    assert Path("runs/hammer/report.html").is_file()
    assert all("iter" in torch.load(path, weights_only=True) for path in Path("runs/hammer/checkpoints").iterdir())

    assert (
        main(["train", "hammer", "--from", "runs/hammer", "--out", "tuned", "--finetune-iterations", "1", *brief]) == 0
    )
    printed = capfd.readouterr()
    assert "privileged" in printed.out
    assert "--teacher-iterations has no effect" in printed.err
    tuned = Run.open("tuned")
    assert [phase.name for phase in tuned.info.phases] == ["teacher-finetune", "students", "dr-finetune"]
    assert (tuned.settings.period, tuned.settings.max_step) == (1.0, 0.03)
    old, new = (read_checkpoint(run.final_checkpoint("teacher")) for run in (Run.open("runs/hammer"), tuned))
    assert 0 < (old["actor_state_dict"]["mlp.0.weight"] - new["actor_state_dict"]["mlp.0.weight"]).abs().mean() < 0.02

    before = contents("tuned")
    assert main(["eval", "tuned", "--methods", "dr", "fused", "--episodes", "3", "--json"]) == 0
    results = json.loads(capfd.readouterr().out)["results"]
    assert [(r["scenario"], r["method"], r["episodes"]) for r in results] == [
        ("hammer", "dr", 3),
        ("hammer", "fused", 3),
    ]
    assert contents("tuned") == before


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[rewards]\n'mine:raises' = 1", "'mine:raises' raised AttributeError.*line 6 of mine.py"),
        ("[rewards]\n'mine:matrix' = 1", r"shape \(7, 2\).*Return a float32 tensor \(n,\)"),
        ("[rewards]\n'mine:mask' = 1", "gave torch.bool"),
        ("[rewards]\n'mine:nan' = 1", "gave a NaN"),
        ("[rewards]\n'mine:of_env' = 1", "is no term"),
        ("[rewards]\n'yours:term' = 1", "No module named 'yours'"),
        ("observations = ['mine:cheats']", "A robot cannot observe the term 'mine:cheats'"),
        ("observations = ['mine:told']", "which the baseline is not told"),
        ("observations = ['mine:frozen']", "other values once it is exported"),
        ("observations = ['mine:miscounted']", "has 2 features"),
    ],
)
def test_a_faulty_term_is_named_before_anything_is_written(text, cause):
    Path("task.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        phys2real.train("tblock", task="task.toml", verify=False)
    assert not Path("runs").exists()


def test_options_go_over_the_cell_file_and_that_over_the_task_file(tblock, capsys):
    Path("cell.toml").write_text(EXAMPLE_CELL.read_text().replace("radius = 0.01", "radius = 0.005"))
    Path("task.toml").write_text("rate = 1\nwindow = 7\n[pusher]\nradius = 0.02")
    info = plan(tblock, task=Path("task.toml"), cell=Path("cell.toml"), rate=5.0)
    settings = info.settings
    assert (settings.rate, settings.max_step, settings.window) == (5.0, 0.02, 7)
    assert (settings.pusher.radius, settings.workspace.inner, settings.workspace.outer) == (0.005, 0.33, 0.76)
    assert "[pusher] in task.toml has no effect" in capsys.readouterr().err
    assert info.command == "phys2real train tblock --rate 5.0 --task task.toml --cell cell.toml"


def test_a_twins_rod_is_trained_with_unless_a_file_gives_another(tblock):
    from phys2real.estimation.system_id.twin import Twin
    from phys2real.objects.model import outline_digest

    twin = Twin(object="tblock", outline=outline_digest(tblock), pusher_radius=0.005)
    assert plan(tblock, Run.open("tblock"), twin).settings.pusher.radius == 0.005
    with pytest.raises(InputError, match=r"fitted with a pusher of radius 0\.005"):
        plan(tblock, None, twin, cell=EXAMPLE_CELL)


def test_weights_are_not_carried_over_to_other_observations(tblock):
    Path("task.toml").write_text("observations = ['object_frame', 'mine:radius']")
    with pytest.raises(InputError, match="other observations"):
        plan(tblock, Run.open("tblock"), task=Path("task.toml"))


@pytest.mark.long
def test_a_run_with_own_terms_needs_them_to_train_but_not_to_run(capfd, program, tiny, tmp_path):
    Path("task.toml").write_text("observations = ['object_frame', 'mine:radius']\n[rewards]\n'mine:radius' = 0.1")
    assert main(["train", "tblock", "--task", "task.toml", "--out", "run", *tiny]) == 0
    Path("task.toml").write_text("observations = ['object_frame']")
    assert main(["train", "tblock", "--task", "task.toml", "--out", "run", "--resume", "--no-verify"]) == 2
    assert "another task than task.toml is now" in capfd.readouterr().err

    # The module lies in the current folder, as one that came with the run might. Only a task file would allow it.
    Path("mine.py").write_text("open('imported', 'w')")
    script = (
        "from phys2real.commands.main import main;"
        "evaluated = main('eval run --episodes 1 --seconds 1 --methods fused'.split());"
        "print(evaluated, main('train tblock --from run'.split()))"
    )
    done = program("python", "-P", "-c", script, cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == "0 2"
    assert "No module named 'mine'" in done.stderr
    assert not Path("imported").exists()


@pytest.mark.slow
def test_after_a_lack_of_memory_the_run_goes_on_with_fewer_environments(capfd, monkeypatch, brief):
    def too_large(engine, objects, settings, num_envs, episode_steps, device, groups):
        if "transition" in groups and num_envs > 8:
            torch.empty(2**60, dtype=torch.uint8)
        return open_engine(engine, objects, settings, num_envs, episode_steps, device, groups)

    monkeypatch.setattr("phys2real.learning.phases.open_engine", too_large)
    assert main(["train", "tblock", *brief]) == 1
    assert (
        "students ran out of memory with 16 environments. Run the command again with --num-envs 8"
        in capfd.readouterr().err
    )
    teacher = Path("runs/tblock/checkpoints/teacher-noise.pt").read_bytes()

    assert main(["train", "tblock", *brief, "--num-envs", "8"]) == 0
    sizes = {phase.name: phase.num_envs for phase in Run.open("runs/tblock").info.phases}
    assert sizes == {"teacher": 16, "teacher-noise": 16, "students": 8, "dr": 16, "dr-refine": 16}
    assert Path("runs/tblock/checkpoints/teacher-noise.pt").read_bytes() == teacher


def test_only_a_compact_object_on_a_cpu_gets_the_shorter_plan(tblock):
    def steps(obj, on_cuda=False, **options):
        return TrainingOptions(**options).plan([obj], None, None, on_cuda, {}).phases[0].rsl_rl["num_steps_per_env"]

    assert steps(tblock) == 6
    assert steps(load_object("hammer")) == steps(tblock, on_cuda=True) == steps(tblock, engine="isaaclab") == 12


def test_finishing_in_isaac_lab_is_short_but_fine_tuning_another_run_is_not(tblock):
    def iterations(parent):
        phases = TrainingOptions().plan([tblock], parent, None, True, {}).phases
        return [phase.iterations for phase in phases if phase.name.endswith("-finetune")]

    assert (iterations(None), iterations(Run.open("tblock"))) == ([10, 10], [100, 100])


def wandb_records(path):
    """An offline run is a LevelDB log after 7 bytes of its own: blocks of 32 KiB, with records cut to fit them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, start, record = path.read_bytes(), 7, b""
    while start < len(data):
        _, size, kind = struct.unpack_from("<IHB", data, start)
        record += data[start + 7 : start + 7 + size]
        if kind in (1, 4):  # a whole record, or a last piece
            yield Record.FromString(record)
            record = b""
        start += 7 + size
        if (padding := -start % 32768) < 7:
            start += padding


@pytest.mark.long
def test_each_phase_is_logged_to_wandb_offline_and_no_key_is_stored(program, monkeypatch, tiny, tmp_path):
    key = "0123456789" * 4
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": key}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", os.fspath(tmp_path / name))
    done = program("phys2real", "train", "tblock", "--logger", "wandb", "--out", "run", "--json", *tiny, cwd=tmp_path)
    assert json.loads(done.stdout)["run"] == "run"

    logged = {}
    for path in Path("run/wandb").glob("offline-run-*/*.wandb"):
        records = list(wandb_records(path))
        (run,) = [record.run for record in records if record.HasField("run")]
        keys = [item.key or item.nested_key[0] for record in records for item in record.history.item]
        logged[run.run_group, run.display_name] = keys.count("Loss/learning_rate")
    assert logged == {("run", phase.name): phase.iterations for phase in Run.open("run").info.phases}
    assert not any(key.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not list(Path("run").rglob("*.diff"))


@pytest.mark.long
def test_from_nothing_to_nine_in_ten_with_a_thin_rod_on_a_small_table_and_on_to_the_simulated_arm(
    checkout, monkeypatch
):
    shutil.copy(checkout / "examples/small_table.toml", ".")
    monkeypatch.setattr(
        "phys2real.evaluation.final_evaluation.methods_of", lambda run: ["vlm", "dr"]
    )  # to spare the final evaluation
    budget = {"teacher_iterations": 60, "noise_iterations": 15, "student_iterations": 1, "num_envs": 1024}
    trained = phys2real.train("tblock", task="small_table.toml", verify=False, episodes=128, device="cpu", **budget)
    assert min(result.success_rate for result in trained.results if result.method == "vlm") >= 0.9
    assert Controller.load(trained).run.scene.pusher_radius == pytest.approx(0.005)

    deployed = phys2real.deploy(trained, "sim", method="vlm", seconds=8)
    (trial,) = deployed.trials
    assert trial.stop in ("time_limit", "settled") and trial.position_error < 0.3  # of 0.4
    cell = json.loads((deployed.folder / "deployment.json").read_text())["cell"]
    assert (cell["pusher"]["radius"], cell["workspace"]["outer"]) == (0.005, 0.72)
