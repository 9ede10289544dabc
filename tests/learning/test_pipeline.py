import io
import pickle
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from phys2real import InputError
from phys2real.learning import baseline_process as baseline
from phys2real.learning import pipeline
from phys2real.learning.checkpoint import read_checkpoint, write_checkpoint
from phys2real.learning.distributed import packed
from phys2real.learning.phases import TrainingDiverged, TrainingSession, open_phase
from phys2real.learning.plan import plan_phases
from phys2real.learning.ppo import MuonPPO
from phys2real.learning.training_options import TrainingOptions
from phys2real.objects.model import find_object, load_object
from phys2real.runs.info import RunInfo
from phys2real.runs.run import Run
from phys2real.sim.environment import PlanarEnv
from phys2real.sim.profiling import LaunchCounter
from phys2real.task.file import TaskFile
from phys2real.task.settings import TaskSettings
from phys2real.task.training import TrainingBudget
from phys2real.task.twin import Focus, Situation, TwinFit

SETTINGS = TaskSettings(window=4)
TINY = TrainingBudget(teacher_iterations=6, noise_iterations=1, student_iterations=1, num_envs=16)


def new_run(folder, seed=0, budget=TINY, settings=SETTINGS):
    phases = plan_phases("planar", False, budget, settings)
    info = RunInfo(object="tblock", seed=seed, task=TaskFile(settings=settings), phases=phases, options={}, versions={})
    return pipeline.create_run(folder, [find_object("tblock")], info)


@pytest.mark.parametrize(
    ("engine", "on_cuda", "expected"),
    [
        ("auto", False, "planar planar planar"),
        ("auto", True, "planar planar isaaclab isaaclab"),
        ("planar", True, "planar planar planar"),
        ("isaaclab", False, "isaaclab isaaclab isaaclab"),
    ],
)
def test_the_engine_of_each_phase_and_an_equal_budget_for_the_baseline(engine, on_cuda, expected):
    phases = plan_phases(engine, on_cuda, TrainingBudget(), SETTINGS)
    teacher, students, dr = ([p for p in phases if p.learner == name] for name in ("teacher", "students", "dr"))
    assert " ".join(phase.engine for phase in teacher + students) == expected
    assert [phase.com_noise for phase in teacher[:2]] == [0, 0.015]
    assert students[0].starts_from == (teacher[-1].name,)
    for ours, theirs in zip(teacher, dr, strict=True):
        assert (ours.engine, ours.iterations, ours.num_envs) == (
            theirs.engine,
            theirs.iterations,
            theirs.num_envs,
        )
        assert ours.rsl_rl | {"obs_groups": None} == theirs.rsl_rl | {"obs_groups": None}
        assert theirs.rsl_rl["obs_groups"]["actor"] == ["policy"]


@pytest.mark.parametrize("fault", ["nan pose", "infinite pose", "nan gradient"])
def test_a_nan_stops_training_with_the_last_good_checkpoint_intact(tmp_path, monkeypatch, fault):
    monkeypatch.setattr("phys2real.learning.phases.CHECKPOINT_SECONDS", 0.0)
    run, update = new_run(tmp_path / "run"), MuonPPO.update

    def poisoned_update(self):
        if len(steps) == 3 * 12 and fault == "nan gradient":
            self.rollout.advantages.fill_(torch.nan)
        return update(self)

    def poisoned_step(self, actions):
        steps.append(actions)
        if len(steps) == 2 * 12 + 3 and fault != "nan gradient":
            self.state.truth.pose[0] = torch.nan if fault == "nan pose" else torch.inf
        return step(self, actions)

    steps, step = [], PlanarEnv.step
    monkeypatch.setattr(MuonPPO, "update", poisoned_update)
    monkeypatch.setattr(PlanarEnv, "step", poisoned_step)
    with pytest.raises(TrainingDiverged, match="iteration 3 of the phase teacher"):
        pipeline.train(run, TrainingSession())
    checkpoint = read_checkpoint(run.checkpoint("teacher"))
    assert checkpoint["iter"] == 2
    assert all(weight.isfinite().all() for weight in checkpoint["actor_state_dict"].values())
    with pytest.raises(InputError, match="--resume"):
        Run.open(run.folder)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A tiny run with seed 0, trained in this process alone."""
    return pipeline.train(new_run(tmp_path_factory.mktemp("finished") / "run"), TrainingSession())


@pytest.mark.slow
def test_another_seed_gives_other_weights(finished_run, tmp_path):
    other = pipeline.train(new_run(tmp_path / "run", seed=1), TrainingSession())
    assert not set(finished_run.info.graphs.values()) & set(other.info.graphs.values())


@pytest.fixture
def baseline_has_a_process(monkeypatch):
    monkeypatch.setitem(baseline.WORTH_A_PROCESS, "planar", 1)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})


def baseline_children():
    children = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in children if "phys2real.learning.baseline_process" in child.cmdline()]


@pytest.mark.slow
def test_a_seed_gives_the_same_weights_with_a_second_process_or_after_that_one_is_killed(
    finished_run, baseline_has_a_process, tmp_path
):
    order = []
    beside = pipeline.train(
        new_run(tmp_path / "beside"), TrainingSession(report=lambda phase, *_: order.append(phase.name))
    )
    assert order.index("dr-refine") < order.index("students")

    def kill_it(phase, done, success):
        if (phase.name, done) == ("teacher", 1):
            baseline_children()[0].kill()

    killed = pipeline.train(new_run(tmp_path / "killed"), TrainingSession(report=kill_it))
    assert finished_run.info.graphs == beside.info.graphs == killed.info.graphs


@pytest.mark.slow
def test_a_stop_ends_the_second_process_and_it_saves(tmp_path, baseline_has_a_process):
    run = new_run(tmp_path / "run", budget=TINY.model_copy(update={"teacher_iterations": 100_000}))

    def stop_at_five(phase, done, success):
        if phase.name == "dr" and done >= 5:
            assert baseline_children()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pipeline.train(run, TrainingSession(report=stop_at_five))
    assert not baseline_children()
    assert read_checkpoint(run.checkpoint("dr"))["iter"] >= 5


def test_episodes_that_began_at_a_random_age_are_not_logged(finished_run):
    """They are short, so their reward would look like a collapse after every resume and at every new phase."""
    # 60 steps an episode and 12 an iteration: none that ends before the fifth's last step has run in full.
    assert min(iteration for iteration, _ in finished_run.read_curves().success["teacher"]) in (5, 6)
    events = EventAccumulator(str(finished_run.folder / "tensorboard/teacher")).Reload()
    lengths = events.Scalars("Train/mean_episode_length")
    assert min(event.step for event in lengths) in (4, 5)
    assert min(event.value for event in lengths) > 30  # an episode ages faster at its goal


def test_an_iteration_with_its_log_and_its_check_for_nan_reads_the_device_once(tmp_path):
    """With a twin's focus, whose constants must not be copied to the device at every draw of episodes."""
    situation = Situation(start=(0.5, 0.2, 0.0), goal=(0.5, -0.2, 0.0), rod=(0.35, 0.0))
    focus = Focus(com=((0.0, 0.0), (0.01, 0.0), (0.0, 0.01)), situations=(situation,))
    run = new_run(tmp_path / "run", settings=SETTINGS.model_copy(update={"twin": TwinFit(focus=focus)}))
    with LaunchCounter() as counter, open_phase(run, 0, 0, TrainingSession()) as phase:
        phase.alg.second_core = None
        phase.learn(6)
        with counter.count() as counts:
            phase.learn(3)
    # What follows each reading works on its copy.
    on_the_host = ("phys2real.learning.phases", "rsl_rl.utils.logger", "tensorboard")
    on_the_host += ("phys2real.learning.logger: `item`",)
    before_logging = [wait for wait in counts.waits if not wait.startswith(on_the_host)]
    assert [wait.partition(" (")[0] for wait in before_logging] == ["phys2real.learning.logger: `cpu`"] * 3
    assert counter.fallen_back == []


def test_fine_tuning_in_isaac_lab_goes_on_at_the_rate_at_which_the_planar_phases_ended():
    for learner in ("teacher", "dr"):
        *_, planar, franka = (
            p.rsl_rl["algorithm"] for p in plan_phases("auto", True, TrainingBudget(), SETTINGS) if p.learner == learner
        )
        assert franka["learning_rate"] == planar["final_learning_rate"]


def test_the_baseline_keeps_the_teachers_environments_unless_it_is_what_did_not_fit(tmp_path):
    run = new_run(tmp_path / "run")
    sizes = []
    for finished in (run.info.phases[:2], run.info.phases[2:3]):
        for phase in finished:
            write_checkpoint(run.checkpoint(phase.name), {"iter": phase.iterations, "success": []})
        sizes.append([phase.num_envs for phase in pipeline.with_num_envs(run, 8).info.phases])
    assert sizes == [[16, 16, 8, 16, 16], [16, 16, 16, 8, 16]]


def test_other_ranks_are_sent_each_object_of_a_run_of_several(tmp_path):
    folders = [find_object("tblock"), find_object("hammer")]
    objects = list(map(load_object, folders))
    run = pipeline.create_run(tmp_path / "run", folders, TrainingOptions().plan(objects, None, None, False, {}))
    zipfile.ZipFile(io.BytesIO(packed(run))).extractall(tmp_path / "copy")
    assert list(map(load_object, Run.open(tmp_path / "copy", finished=False).trained_folders)) == objects


def test_a_run_resumes_without_its_empty_folders_as_in_a_bucket(tmp_path):
    run = new_run(tmp_path / "run", budget=TINY.model_copy(update={"teacher_iterations": 1}))
    for folder in run.folder.iterdir():
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    with open_phase(run, 0, 0, TrainingSession()) as phase:
        phase.train()
    assert read_checkpoint(run.checkpoint("teacher"))["iter"] == 1


def test_a_checkpoint_is_read_without_the_gpu_and_a_lack_of_memory_is_not_called_damage(run_copy, monkeypatch):
    def load(path, map_location, **options):
        assert map_location == "cpu"
        raise MemoryError

    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(MemoryError):
        read_checkpoint(Run.open(run_copy).final_checkpoint("teacher"))


def test_a_second_trainer_is_refused(tmp_path):
    run = new_run(tmp_path / "run")
    with pipeline.sole_writer(run), pytest.raises(InputError, match="Another process"), pipeline.sole_writer(run):
        pass


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_is_never_unpickled(tmp_path):
    torch.save({"format_version": 1, "iter": 1, "success": Payload(tmp_path / "ran")}, tmp_path / "zip.pt")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    for name in ("zip.pt", "plain.pt"):
        with pytest.raises(InputError, match="damaged"):
            read_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_one_flipped_bit_in_a_checkpoint_is_noticed(run_copy):
    path = Run.open(run_copy).final_checkpoint("teacher")
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_checkpoint(path)
