"""The package as others get it: installed outside the checkout, beside the dependencies that are already here."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest


def call(*command, cwd):
    environment = os.environ | {"PYTHONPATH": ""}  # the checkout must not be found
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def repository(checkout, tmp_path_factory):
    """The working tree as a git repository of its own, so that changes not yet committed are tested too."""
    folder = tmp_path_factory.mktemp("install") / "repository"

    def left_out(parent, names):
        outputs = {"runs", "evals", "logs", "build"} if Path(parent) == checkout else set()
        return [name for name in names if name.startswith(".") or name in outputs]

    shutil.copytree(checkout, folder, ignore=left_out)
    shutil.copy(checkout / ".gitignore", folder)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        call("git", *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
@pytest.mark.slow
def test_the_commands_run_when_installed_elsewhere(checkout, repository, tiny, tmp_path, source):
    uv = shutil.which("uv", path=f"{os.environ['PATH']}{os.pathsep}{checkout / '.tools/bin'}")
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python, phys2real = tmp_path / "env/bin/python", tmp_path / "env/bin/phys2real"
    # A path in a .pth file lends the dependencies, but not the editable install that lies among them.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    offline = ["--no-build-isolation", "--no-cache", "--no-index", "--python", python]
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        call(uv, "build", "--wheel", *offline, "--out-dir", tmp_path, repository, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    call(uv, "pip", "install", "--no-deps", *offline, requirement, cwd=tmp_path)

    where = (
        "import phys2real, phys2real_assets as a, phys2real_tasks as t; print(*(m.__file__ for m in (phys2real, a, t)))"
    )
    assert call(python, "-c", where, cwd=tmp_path).count(str(tmp_path)) == 3
    shipped = list(tmp_path.glob("env/lib/*/site-packages/phys2real_assets/**/*.usda"))
    assert len(shipped) == len(list(repository.glob("usd_assets/**/*.usda"))) >= 4
    installed = next(tmp_path.glob("env/lib/*/site-packages/phys2real"))
    for path in call("git", "ls-files", cwd=repository / "source/phys2real").splitlines():
        assert (installed / path).is_file()  # templates, scripts and shipped runs too
    if source == "git":  # test_docker.py has the quick test of training from an installed package
        assert json.loads(call(phys2real, "train", "tblock", "--json", *tiny, cwd=tmp_path))["run"] == "runs/tblock"
    results = json.loads(
        call(phys2real, "eval", "hammer", "--methods", "fused", "--episodes", 32, "--json", cwd=tmp_path)
    )["results"]
    assert results[-1]["success_rate"] >= 0.75


@pytest.mark.slow
def test_the_run_script_adds_nothing_to_the_output_once_set_up(checkout, tmp_path):
    if not (checkout / ".venv/.stamp").exists():
        pytest.skip("this environment was not made by scripts/run or scripts/test")
    done = subprocess.run([checkout / "scripts/run", "eval", "teapot"], cwd=tmp_path, capture_output=True, check=False)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, b"", 1)
