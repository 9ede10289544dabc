"""`train` where nobody watches: stopped, killed, out of disk, started twice, and on several ranks."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from phys2real.commands.main import main
from phys2real.core.terminal import Progress
from phys2real.learning.checkpoint import read_checkpoint
from phys2real.runs.run import Run

BIN = Path(sys.executable).parent
STOPPED = "phys2real: Stopped. run keeps its checkpoints: the same command carries on."


@pytest.fixture
def train(brief):
    return ["train", "tblock", "--out", "run", *brief]


@contextmanager
def started(*command, **options):
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()


PAUSING = """
import os, sys
from phys2real.commands.main import main
from phys2real.learning import phases

class PausingSession(phases.TrainingSession):
    def __init__(self, device, report=lambda *progress: None, *others, **options):
        def pause(phase, done, success):
            report(phase, done, success)
            if (os.environ.get("RANK", "0"), phase.name, done) == ({rank!r}, {phase!r}, 2):
                os.write(2, b"paused %d\\n" % os.getpid())
                os.read(0, 1)
        super().__init__(device, pause, *others, **options)

phases.CHECKPOINT_SECONDS = 3600
phases.TrainingSession = PausingSession
sys.exit(main())
"""


def pausing_script(phase="teacher", rank="0"):
    """`phys2real`, but one rank waits for its standard input to close once it has done two iterations and saved one.

    So what a test does to it comes in the middle of training, however fast the machine is.
    """
    script = Path("pausing.py")
    script.write_text(PAUSING.format(phase=phase, rank=rank))
    return script


def wait_until_paused(process):
    """Return the process, or the child of it, in which `pausing_script` is waiting."""
    errors = ""
    for line in process.stderr:
        if line.startswith("paused "):
            return psutil.Process(int(line.split()[1]))
        errors += line
    raise AssertionError(errors)


def iterations(phase="teacher"):
    return read_checkpoint(Path(f"run/checkpoints/{phase}.pt"))["iter"]


def logged_iterations(phase):
    return [event.step for event in EventAccumulator(f"run/tensorboard/{phase}").Reload().Scalars("Loss/learning_rate")]


@pytest.mark.slow
def test_after_a_kill_ctrl_c_and_sigterm_the_same_command_carries_on(capfd, monkeypatch, train):
    command = [*train, "--teacher-iterations", "4"]
    with started(sys.executable, pausing_script(), *command) as process:
        wait_until_paused(process)
        assert main(command) == 2
        assert "Another process is training run" in capfd.readouterr().err
        process.kill()
    assert iterations() == 1

    assert main(train) == 2
    assert "--teacher-iterations 4" in capfd.readouterr().err

    def interrupt_baseline(progress, name, done, *others):
        if (name, done) == ("dr (planar)", 2):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("phys2real.learning.phases.CHECKPOINT_SECONDS", 3600)
        patch.setattr(Progress, "show", interrupt_baseline)
        assert main([*command, "--seed", "0"]) == 1
    assert capfd.readouterr().err.splitlines()[-1] == STOPPED
    assert iterations("dr") == 2, "the last whole iteration is saved on the way out"
    teacher = Path("run/checkpoints/teacher.pt").read_bytes()

    with monkeypatch.context() as patch:
        patch.setattr("phys2real.evaluation.final_evaluation.run_grid", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert main(command) == 1
    errors = capfd.readouterr().err
    assert "dr (planar) 2/4" in errors and errors.splitlines()[-1] == STOPPED

    assert main(["train", "tblock", "--out", "run", "--resume", "--no-verify", "--episodes", "1"]) == 0
    assert Path("run/report.html").is_file() and Path("run/checkpoints/teacher.pt").read_bytes() == teacher
    assert logged_iterations("dr") == [0, 1, 2, 3]
    assert main(command) == 2, "a finished run is left alone"


@pytest.mark.long
def test_what_a_killed_job_logged_after_its_last_checkpoint_is_hidden(program, train):
    """TensorBoard orders its files by the second in which they were made, so the second job is a new process too."""
    command = [*train, "--teacher-iterations", "4"]
    with started(sys.executable, pausing_script(), *command) as process:
        wait_until_paused(process).kill()
    program("python", "-m", "phys2real", *command, cwd=".")
    assert logged_iterations("teacher") == [0, 1, 2, 3]


@pytest.mark.long
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_signal_from_outside_saves_the_last_iteration_and_gives_one_line(train, stop):
    def hear_ctrl_c():  # a background job would ignore it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with started(sys.executable, pausing_script(), *train, "--teacher-iterations", "80", preexec_fn=hear_ctrl_c) as job:
        wait_until_paused(job).send_signal(stop)
        errors = job.communicate()[1]
    assert (job.returncode, errors.splitlines()[-1]) == (1, STOPPED)
    assert "Traceback" not in errors and "\x1b" not in errors
    assert 2 <= iterations() < 80


def test_sigterm_ends_a_process_that_is_stuck_in_a_library(program):
    script = """
import ctypes, os, signal, threading
from phys2real.commands.main import prompt_stop
signal.signal(signal.SIGTERM, signal.default_int_handler)
lock, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
with prompt_stop("Stopped.", grace_seconds=0.2):
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
    libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)
"""
    assert program("python", "-c", script, cwd=".", status=1).stderr == "phys2real: Stopped.\n"


@pytest.mark.parametrize(
    "largest_file", [pytest.param(100, marks=pytest.mark.long), 100_000], ids=["logs fail", "checkpoint fails"]
)
@pytest.mark.slow
def test_running_out_of_space_gives_one_line_and_keeps_the_checkpoint(train, largest_file):
    with started(sys.executable, pausing_script(), *train, "--teacher-iterations", "20") as process:
        wait_until_paused(process)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (largest_file, largest_file))
        errors = process.communicate()[1]
    assert process.returncode == 1
    assert "keeps its last checkpoint: free some space" in errors.splitlines()[-1]
    assert "Traceback" not in errors
    assert iterations() == 1
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["teacher.pt"]


@pytest.mark.parametrize(
    ("spoil", "remedy"),
    [("mount -o remount,ro volume", "make it writable"), ("cat /dev/zero >volume/filler || true", "free some space")],
)
@pytest.mark.long
def test_a_real_volume_that_is_read_only_or_full(run_copy, spoil, remedy):
    Path("volume").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if subprocess.run([*mount, "mount -t tmpfs none volume"], capture_output=True, check=False).returncode:
        pytest.skip("this user may not mount a file system of their own")
    (run_copy / "checkpoints/dr-refine.pt").unlink()
    script = f"""
        mount -t tmpfs -o size=8m none volume; cp -r "$1" volume/run; ({spoil}) 2>/dev/null
        "$2" train tblock --out volume/run --resume --no-verify || echo "status $?"
        diff -r "$1/checkpoints" volume/run/checkpoints"""
    done = subprocess.run(
        [*mount, script, "-", run_copy, BIN / "phys2real"], capture_output=True, text=True, check=True
    )
    assert done.stdout == "status 1\n"
    assert remedy in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.long
def test_kills_at_random_moments_end_in_a_whole_run(checkout, program, tiny):
    options = ["--kills", 7, "--least-success", 0, "--", "tblock", *tiny, "--teacher-iterations", 20]
    report = json.loads(program("python", checkout / "scripts/benchmark.py", "kills", *options, cwd=".").stdout)
    assert [kill["status"] for kill in report["kills"]] == [-signal.SIGKILL] * 7
    assert {kill["aimed_at"] for kill in report["kills"]} >= {"start-up", "teacher", "students", "trials"}
    assert [result["method"] for result in report["results"]] == [result["method"] for result in report["undisturbed"]]


@pytest.fixture
def torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with socket.create_server(("127.0.0.1", 0)) as free:
        return [BIN / "torchrun", "--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]


RECORDING_RANK = """
import os, sys, torch
from phys2real.commands.main import main
from phys2real.learning.phases import PhaseRunner
from phys2real.sim.tracing import tensors_in
train, seen = PhaseRunner.train, []
def recorded(runner):
    train(runner)
    seen.append({"com": runner.env.task.conditions.com, "weights": tensors_in(runner.alg.save())})
    torch.save(seen, "../seen-" + os.environ["RANK"])
PhaseRunner.train = recorded
sys.exit(main())
"""


@pytest.mark.long
def test_two_machines_gather_different_experience_keep_equal_weights_and_only_the_first_writes(torchrun, train):
    script = Path("rank.py").resolve()
    script.write_text(RECORDING_RANK)
    first, second = Path("first"), Path("second")
    first.mkdir(), second.mkdir()
    with (
        started(*torchrun, "--nnodes", "2", "--node-rank", "0", script, *train, "--json", cwd=first) as leader,
        started(*torchrun, "--nnodes", "2", "--node-rank", "1", script, *train, "--json", cwd=second) as follower,
    ):
        printed, errors = leader.communicate()
        assert (leader.returncode, follower.wait()) == (0, 0), errors
        assert not follower.stdout.read()
    assert json.loads(printed)["run"] == "run"
    assert not list(second.iterdir())

    phases = Run.open(first / "run").info.phases
    for phase, ours, theirs in zip(phases, torch.load("seen-0"), torch.load("seen-1"), strict=True):
        assert (ours["com"] != theirs["com"]).all(), phase.name
        assert all(map(torch.equal, ours["weights"], theirs["weights"])), phase.name
        assert len(list((first / "run/tensorboard" / phase.name).iterdir())) == 1


@pytest.mark.parametrize(("victim", "phase"), [("1", "teacher"), pytest.param("0", "students", marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_killed_rank_ends_the_job_with_a_checkpoint_that_resumes(capfd, torchrun, train, victim, phase):
    length = {"teacher": ["--teacher-iterations", "4"], "students": ["--student-iterations", "3"]}[phase]
    two_ranks = [*torchrun, "--nproc-per-node", "2"]
    script = pausing_script(phase, victim)
    with started(*two_ranks, script, *train, *length, env=os.environ | {"TMPDIR": str(Path.cwd())}) as job:
        paused = wait_until_paused(job)
        ranks = psutil.Process(job.pid).children()
        paused.kill()
        errors = job.communicate()[1]
    assert job.returncode != 0
    assert not any(rank.is_running() for rank in ranks)
    assert "the same command carries on." in errors
    assert 1 <= (stopped_at := iterations(phase)) < int(length[1])

    if victim == "0":
        with started(*two_ranks, "-m", "phys2real", *train, *length) as job:
            errors = job.communicate()[1]
        assert job.returncode == 0, errors
    else:  # a job may also carry on with fewer ranks
        assert main([*train, *length]) == 0
        errors = capfd.readouterr().err
    assert f"{phase} (planar) {stopped_at}/{length[1]}" in errors
    assert Run.open("run").info.graphs


def test_a_world_size_without_torchrun_is_named(capfd, monkeypatch, train):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(train) == 2
    assert "Start with torchrun" in capfd.readouterr().err
