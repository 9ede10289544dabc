"""docker/, without a Docker engine: its scripts as an ordinary user, and its files under their own validators.

Building the image takes too long for a test; scripts/check_image does that.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
import yaml

from phys2real.commands.doctor import SYSTEM_LIBRARIES
from phys2real.commands.parsing import parse

NOBODY = 65534
# The one privilege that is kept is to read, because this Python may lie in root's home.
AS_NOBODY = f"""setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups
    --inh-caps +dac_read_search --ambient-caps +dac_read_search""".split()


@pytest.fixture(scope="module")
def tool(checkout):
    def find(name):
        folders = [
            checkout / ".tools" / folder for folder in ("skypilot/bin", "npm/node_modules/.bin", "conda/bin", "bin")
        ]
        found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
        return found or pytest.skip(f"{name} is not installed; see scripts/install_validators")

    return find


def call(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def instructions(checkout):
    lines = (checkout / "docker/Dockerfile").read_text().splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


@pytest.fixture
def container(checkout, tool):
    """Folders as the image has them, with the files that .dockerignore lets in, and a way to run steps there."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        rules = (checkout / ".dockerignore").read_text().splitlines()
        for path in (path for rule in rules if rule.startswith("!") for path in checkout.glob(rule[1:])):
            copy = root / "source" / path.relative_to(checkout)
            copy.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
        (root / "work").mkdir()
        (root / "bin").mkdir()
        shutil.copy(tool("uv"), root / "bin")
        prefix = AS_NOBODY if os.geteuid() == 0 else []
        if prefix:
            if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
                pytest.skip("root cannot become an ordinary user here")
            call("chown", "-R", f"{NOBODY}:{NOBODY}", root)
        environment = {
            "PATH": f"{root}/venv/bin:{root}/bin:/usr/bin:/bin",
            "HOME": "/",
            "PYTHON": os.path.realpath(sys.executable),
            "UV_NO_CACHE": "1",
            "UV_OFFLINE": "1",
        }
        yield root, lambda *command, cwd, **options: call(*prefix, *command, cwd=root / cwd, env=environment, **options)


@pytest.mark.long
def test_the_images_steps_install_and_train_as_an_ordinary_user_without_a_home(container, tiny):
    root, run = container
    venv, project = root / "venv", root / "source/pyproject.toml"
    # The dependencies are 8 GB, so this step is given none to fetch, and borrows those that are here.
    whole = project.read_text()
    project.write_text(re.sub(r"(?ms)^(dependencies|scan) = \[.*?^\]", r"\1 = []", whole))
    run("docker/install.sh", "dependencies", venv, cwd="source")
    project.write_text(whole)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run("docker/install.sh", "project", venv, cwd="source")
    assert "ISAACSIM_INDEX" in run("docker/install.sh", "isaacsim", venv, cwd="source", status=2).stderr

    entrypoint = root / "source/docker/entrypoint.sh"
    done = run(entrypoint, "train", "tblock", "--resume", "--json", *tiny, cwd="work")
    report = root / "work" / json.loads(done.stdout)["report"]
    assert report.stat().st_uid != 0
    assert list((root / "work/.cache/warp").rglob("*.o")), "compiled kernels stay on the volume"
    assert (
        str(venv) in run(entrypoint, "python", "-c", "import phys2real; print(phys2real.__file__)", cwd="work").stdout
    )

    assert run(entrypoint, "bash", "-c", "echo $CUDA_CACHE_PATH", cwd="work").stdout.startswith(f"{root}/work/")

    (root / "work").chmod(0o555)
    (line,) = run(entrypoint, "train", "hammer", "--out", "other", *tiny, cwd="work", status=2).stderr.splitlines()
    assert "Cannot create other (Permission denied)" in line


def test_the_dockerfile_runs_scripts_that_exist_ends_unprivileged_and_accepts_no_licence(checkout):
    user, users_at_entry = "0", []
    for name, value in instructions(checkout):
        user = value if name == "USER" else user
        if name in ("RUN", "ENTRYPOINT"):
            script = json.loads(value)[0].removeprefix("/opt/source/")
            assert os.access(checkout / script, os.X_OK)
            assert user.startswith("0") == script.endswith("system.sh")
            users_at_entry += [user] * (name == "ENTRYPOINT")
    assert users_at_entry == ["1000:1000"] * 2
    assert not any("EULA" in path.read_text() for path in (checkout / "docker").iterdir())

    system, environment = ((checkout / name).read_text() for name in ("docker/system.sh", "scripts/environment.sh"))
    assert all(package in system for package in SYSTEM_LIBRARIES.values())
    assert re.search(r"UV_VERSION=\S+", environment)[0] in system


def test_the_linters_find_nothing(checkout, tool, tmp_path):
    assert not call(tool("dockerfile-utils"), "lint", checkout / "docker/Dockerfile").stdout
    (tmp_path / "Dockerfile").write_text("FROM ubuntu\nCOPY one\n")
    call(tool("dockerfile-utils"), "lint", tmp_path / "Dockerfile", status=1)
    call(tool("shellcheck"), *checkout.glob("docker/*.sh"), checkout / "scripts/check_image")


def test_compose_takes_its_file(checkout, tool):
    command = [tool("docker-compose"), "--file", checkout / "docker/compose.yaml", "config", "--format", "json"]
    train, tensorboard = map(json.loads(call(*command).stdout)["services"].get, ("train", "tensorboard"))
    assert parse(train["command"]).resume
    assert train["volumes"] == tensorboard["volumes"]
    assert Path(train["build"]["context"], train["build"]["dockerfile"]).is_file()
    assert [port["host_ip"] for port in tensorboard["ports"]] == ["127.0.0.1"]


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / name).chmod(0o755)


def test_skypilots_set_up_runs_from_files_that_have_lost_their_executable_bits(checkout, tmp_path):
    for name in ("docker/require_gpu.sh", "scripts/run"):
        (tmp_path / name).parent.mkdir()
        shutil.copyfile(checkout / name, tmp_path / name)
    (tmp_path / "bin").mkdir()
    (tmp_path / "scripts/environment.sh").write_text(f"venv={tmp_path}")
    stand_in(tmp_path / "bin", "nvidia-smi", "echo 580.65.06, 8.9, NVIDIA L4")
    stand_in(tmp_path / "bin", "phys2real", 'echo "ran $*"')
    set_up = yaml.safe_load((checkout / "docker/skypilot.yaml").read_text())["setup"]
    done = call("bash", "-c", set_up, cwd=tmp_path, env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"})
    assert done.stdout == "ran doctor\n"


@pytest.mark.parametrize(
    ("failing", "complaint"),
    [("nothing", None), ("build", "did not build"), ("doctor", "doctor found"), ("train", "training failed")],
)
def test_check_image_passes_only_if_the_image_builds_and_trains(checkout, tmp_path, failing, complaint):
    docker = f"""
        echo "$*" >>{tmp_path}/calls
        [[ " $* " != *" {failing} "* ]] || exit 1
        [[ $* =~ --volume\\ ([^:]+):.*\\ train ]] || exit 0
        mkdir -p "${{BASH_REMATCH[1]}}/runs/tblock" && echo weights >"${{BASH_REMATCH[1]}}/runs/tblock/policy.onnx"
    """
    stand_in(tmp_path, "docker", docker)
    command = checkout / "scripts/check_image", "--base", "my-base", "--gpu"
    done = call(*command, status=int(bool(complaint)), env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    if complaint:
        assert complaint in done.stderr.splitlines()[-1] and not done.stdout
        return
    *_, build, _, train = map(str.split, (tmp_path / "calls").read_text().splitlines())
    assert "BASE=my-base" in build and ["FROM", "${BASE} AS dependencies"] in instructions(checkout)
    assert "--gpus" in train and not train[train.index("--user") + 1].startswith("0:")
    assert parse(train[train.index("train") :]).device == "cuda"


def test_skypilot_takes_its_task(checkout, tool, tmp_path):
    script = """
import sys, sky, yaml
config = yaml.safe_load(open(sys.argv[1]))
config["envs"]["BUCKET"] = "some-bucket"
task = sky.Task.from_yaml_config(config)
assert all(resources.use_spot for resources in task.resources) and list(task.storage_mounts) == ["/work"]
assert all("cuda13" in resources.image_id[None] for resources in task.resources)
"""
    python, task = Path(tool("sky")).with_name("python"), checkout / "docker/skypilot.yaml"
    call(python, "-c", script, task, cwd=checkout, env={"HOME": tmp_path, "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"})
    arguments = shlex.split(yaml.safe_load(task.read_text())["run"].partition("-m phys2real")[2])
    assert parse(arguments).resume
