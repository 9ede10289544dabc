"""The examples of docs/extending.md. tests/tasks runs the Isaac Lab one, and tests/commands the small table."""

import json
import re
import sys

import pytest

from phys2real.commands.main import main
from phys2real.runs.run import Run


@pytest.fixture(autouse=True)
def beside_the_examples(checkout, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(checkout / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("examples")]:
        del sys.modules[name]


def test_the_code_on_the_page_is_that_of_the_examples(checkout):
    blocks = re.findall(
        r"\[examples/(\S+)\]\(\S+\):\n\n```\w+\n(.*?)```", (checkout / "docs/extending.md").read_text(), re.S
    )
    assert blocks
    for name, code in blocks:
        assert code in (checkout / "examples" / name).read_text(), name


def test_the_manual_points_to_every_example(checkout):
    manual = "".join(page.read_text() for page in (checkout / "docs").glob("*.md"))
    for example in (checkout / "examples").glob("*.*"):
        assert f"examples/{example.name}" in manual


@pytest.mark.slow
def test_own_terms_are_trained_with(tiny):
    assert main(["train", "tblock", "--task", "examples/terms.toml", "--out", "run", *tiny]) == 0
    settings = Run.open("run").settings
    assert settings.observations[-1].name == "examples.terms:goal_from_rod"
    assert settings.rewards["examples.terms:spinning"] < 0


@pytest.mark.slow
def test_own_methods_are_evaluated_and_rehearsed(capfd):
    methods = ["examples.methods:push_lines", "examples.methods:Cautious"]
    options = ["--scenarios", "top", "--episodes", "8", "--json"]
    assert main(["eval", "tblock", "--methods", "vlm", *methods, *options]) == 0
    prior, lines, cautious = json.loads(capfd.readouterr().out)["results"]
    assert max(lines["position_error"], cautious["position_error"]) < 0.1  # of the 0.4 m at the start
    assert lines["final_com_error"] != prior["final_com_error"]
    assert cautious["time"] > prior["time"]

    assert main(["deploy", "tblock", "--robot", "sim", "--method", methods[0], "--seconds", "5", "--json"]) == 0
    (trial,) = json.loads(capfd.readouterr().out)["trials"]
    assert trial["stop"] == "time_limit" and trial["position_error"] < 0.35  # of 0.4


@pytest.mark.long
def test_stable_baselines_3_improves(program, tmp_path):
    printed = program("python", "examples/sb3_ppo.py", 250_000, cwd=tmp_path).stdout
    (before, margin), (after, other_margin) = (map(float, each) for each in re.findall(r"(\S+) ± (\S+)", printed))
    assert after - other_margin > before + margin


@pytest.mark.slow
def test_stable_baselines_3_learns_in_the_environment_and_is_scored_before_and_after(program, tmp_path):
    printed = program("python", "examples/sb3_ppo.py", 1000, cwd=tmp_path).stdout
    before, after = re.findall(r"(\S+) ± \S+", printed)
    assert float(before) != float(after)
