"""One config class gives a command its flags, its Python keywords and its help."""

import inspect
import re
import runpy
import tomllib
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import phys2real
from phys2real import Belief, InputError
from phys2real.commands.config import CommandConfig, json_option, python_function
from phys2real.commands.main import main
from phys2real.commands.parsing import COMMANDS, parse
from phys2real.core.options import option

RELEASED = tomllib.loads(Path(__file__).with_name("released_options.toml").read_text())


@dataclass(frozen=True)
class NudgeConfig(CommandConfig):
    """Nudge some objects."""

    objects: tuple[str, ...] = option("What to nudge.", positional=True)
    _: KW_ONLY
    distance: float = option("How far [m].", 0.1, within=(0, 1), unit="metres")
    count: int = option("How often.", 1)
    side: Literal["left", "right"] = option("From where.", "left")
    point: tuple[float, float] | None = option("Where.", None)
    prior: Belief | Path | None = option("What is known.", None)
    parent: Path | None = option("An earlier nudge.", None, flag="from")
    verify: bool = option("Skip the check.", True)
    json: bool = json_option()

    def nudge(self) -> "NudgeConfig":
        """Return the config."""
        return self


nudge = python_function(NudgeConfig, NudgeConfig.nudge)


def help_of(capsys, *command):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    return capsys.readouterr().out


def test_python_arguments_become_the_fields_own_types():
    config = nudge(Path("mug"), distance=1, count=np.int64(2), point=np.array([1, 2]), prior="prior.json")
    assert config == NudgeConfig(("mug",), distance=1.0, count=2, point=(1.0, 2.0), prior=Path("prior.json"))
    assert (type(config.distance), type(config.count)) == (float, int)
    belief = Belief((0, 0), (0.01, 0.01))
    assert nudge(iter(["mug", Path("box")]), prior=belief) == NudgeConfig(("mug", "box"), prior=belief)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"distance": 2}, "--distance must be from 0 to 1, in metres, not 2."),
        ({"distance": float("nan")}, "--distance must be from 0 to 1"),
        ({"distance": "far"}, "distance must be a number, in metres, not 'far'."),
        ({"count": 1.5}, "count must be a whole number"),
        ({"count": True}, "count must be a whole number"),
        ({"side": "up"}, "side must be one of 'left', 'right'"),
        ({"point": (1, 2, 3)}, "point must be 2 finite numbers"),
        ({"prior": 3}, "prior must be a Belief or a path"),
        ({"verify": "no"}, "verify must be True or False"),
        ({"distanse": 0.1}, "Did you mean 'distance'?"),
        ({"no_verify": True}, "Did you mean 'verify'?"),
        ({"from_": "run"}, "Did you mean 'parent'?"),
        ({"json": True}, "no option 'json'"),
        ({"objects": "box"}, "multiple values for argument 'objects'"),
    ],
)
def test_a_bad_python_argument_is_named(keywords, message):
    with pytest.raises(InputError, match=re.escape(message)):
        nudge("mug", **keywords)


def test_pythons_help_shows_each_keyword_with_its_default_and_its_text():
    assert str(inspect.signature(nudge)).startswith("(objects, *, distance=0.1, count=1, side='left', point=None,")
    assert "\n    distance: How far [m].\n" in nudge.__doc__
    assert nudge.__doc__.endswith("verify: If False: skip the check.")


def test_flags_that_are_spelled_unlike_their_keywords_reach_them():
    assert parse(["train", "tblock"]).verify
    config = parse(["train", "tblock", "--no-verify", "--from", "any"])
    assert (config.verify, config.parent) == (False, Path("any"))


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_no_released_flag_is_lost(capsys, command):
    assert set(RELEASED["flags"][command].split()) <= set(
        re.findall(r"^[│ ] (--[\w-]+)", help_of(capsys, command), re.M)
    )


@pytest.mark.parametrize("function", RELEASED["keywords"])
def test_no_released_keyword_is_lost(function):
    assert set(RELEASED["keywords"][function].split()) <= set(
        inspect.signature(getattr(phys2real, function)).parameters
    )


def test_the_list_of_commands_loads_no_slow_library(program):
    script = """
import contextlib, sys
from phys2real.commands.main import main
with contextlib.suppress(SystemExit):
    main(["--help"])
print(sorted({"torch", "warp", "mujoco", "trimesh", "matplotlib", "cv2", "viser", "open3d"} & sys.modules.keys()))
"""
    printed = program("python", "-c", script, cwd=".").stdout
    assert all(command in printed for command in COMMANDS)
    assert printed.splitlines()[-1] == "[]"


def test_the_deploy_script_is_the_deploy_command(capsys, checkout, monkeypatch):
    monkeypatch.setattr("sys.argv", ["deploy.py", "tblock", "--robot", "sim", "--trials", "0"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(checkout / "scripts/deploy.py", run_name="__main__")
    assert "--trials must be from 1 to 999" in capsys.readouterr().err


def test_a_repeated_option_is_warned_of(capsys):
    command = parse(["deploy", "tblock", "--robot", "sim", "--goal", "0.5", "0", "0", "--goal", "0.6", "0", "-1"])
    assert command.goal == (0.6, 0, -1) and "--goal is given 2 times" in capsys.readouterr().err


FIRST_OPTIONS = {
    "demo": "--object",
    "eval": "--object --methods --episodes",
    "deploy": "--robot --object --tracker --goal --trials",
    "view": "--video",
    "scan": "--mass --out --json --length",
    "prior": "--out --note",
    "train": "--out --from --task",
    "calibrate": "--robot --tracker",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_first_what_is_required_and_most_used_and_last_where_a_page_is_served(capsys, command):
    entries = re.split(r"^[│ ] (?=--)", help_of(capsys, command), flags=re.M)[1:]
    options = [entry.split()[0] for entry in entries]
    is_required = ["(required)" in entry for entry in entries]
    assert options and is_required == sorted(is_required, reverse=True)
    assert " ".join(options).startswith(FIRST_OPTIONS.get(command, ""))
    assert "--host" not in options or options[-2:] == ["--host", "--port"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_no_default_that_says_nothing(capsys, command):
    words = " ".join(help_of(capsys, command).replace("│", " ").split())
    assert not re.search(r"\(default: (None|False|'')?\)", words)
