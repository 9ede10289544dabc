"""Methods from outside the package, on the same trials and behind the same limits as the built-in ones."""

import json
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest

from phys2real import Belief, Controller, InputError, Method, Phys2RealError, register_method
from phys2real.commands.main import main
from phys2real.control.registry import find_method
from phys2real.runs.run import ConfiguredRun

PRIOR = Belief((0.0, 0.04), (0.005, 0.014))
MINE = """
    import numpy as np
    from phys2real import Beliefs, Controller, Method

    def wrapped(run, prior):
        return Controller.load(run, prior, "fused")

    class Plain:
        def __init__(self, run, prior):
            self.steps = 0
        def reset(self, goal):
            pass
        def step(self, object_pose, pusher_xy):
            self.steps += 1
            return self.answer() if self.steps > 1 else pusher_xy

    def plain(answer):
        return type("Mine", (Plain,), {"answer": lambda self: answer()})

    raises = plain(lambda: 1 / 0)
    nan = plain(lambda: (float("nan"), 0.0))
    nothing = plain(lambda: None)
    words = plain(lambda: ("a", "b"))
    three = plain(lambda: (0.5, 0.0, 0.0))
    lunges = plain(lambda: (-3.0, 5.0))
    broken = lambda run, prior: open("absent.txt")
    number = 3

    class Fixed:
        def __init__(self, run):
            pass
        def reset(self, scene, prior):
            self.prior = prior
        def update(self, frame):
            return Beliefs(self.prior.mean * 0 + self.com, self.prior.sigma * self.scale)

    def fixed(com, scale=1):
        return Method(estimator=type("Mine", (Fixed,), {"com": com, "scale": scale}))

    knows = fixed((0.0, 0.061))
    nan_belief = fixed((np.nan, 0.0))
    certain = fixed((0.0, 0.0), scale=0)
"""


@pytest.fixture(autouse=True)
def mine(own_module):
    own_module("mine", MINE)


@pytest.mark.parametrize(("own", "built_in"), [("mine:wrapped", "fused"), ("mine:knows", "privileged")])
def test_an_own_method_that_does_what_a_built_in_one_does_has_the_same_trials(simulate, own, built_in):
    """The workspace is not the trained one, so a controller that a factory loads must be given the changed task."""
    run = ConfiguredRun.open("tblock")
    run = run.with_settings(workspace=run.settings.workspace.model_copy(update={"inner": 0.33, "outer": 0.7}))
    ours, theirs = (simulate(method, episodes=3, steps=6, run=run) for method in (built_in, own))
    for one, other in zip(ours, theirs, strict=True):
        assert np.ptp(one.rod, axis=0).max() > 0.03
        assert other.rod == pytest.approx(one.rod, abs=2e-4)
        assert other.belief[:, 0] == pytest.approx(one.belief[:, 0], abs=1e-3)


def test_a_target_that_is_far_away_is_cut_to_a_step_in_the_workspace(simulate):
    settings = ConfiguredRun.open("tblock").settings
    (episode,) = simulate("mine:lunges", episodes=1, steps=30)
    assert np.linalg.norm(episode.target - episode.rod, axis=1).max() == pytest.approx(settings.max_step, abs=1e-5)
    assert all(settings.workspace.contains(x, y) for x, y in episode.target)


def test_eval_scores_only_those_own_methods_that_have_a_belief(capfd):
    methods = ["mine:wrapped", "mine:lunges", "mine:knows"]
    assert main(["eval", "tblock", "--methods", *methods, "--episodes", "2", "--seconds", "2", "--json"]) == 0
    printed = json.loads(capfd.readouterr().out)
    assert [result["final_com_error"] is None for result in printed["results"][:3]] == [False, True, False]
    assert "mine:lunges" in Path(printed["report"]).read_text()


@pytest.mark.parametrize(
    ("method", "status", "cause"),
    [
        ("mine:raises", 1, "ZeroDivisionError: division by zero (line 20 of mine.py)"),
        ("mine:broken", 1, "FileNotFoundError"),
        ("mine:nan", 1, "a target that is not finite"),
        ("mine:nothing", 1, "a target of shape (2,)"),
        ("mine:words", 1, "could not convert"),
        ("mine:three", 1, "a target of shape (2, 3)"),
        ("mine:nan_belief", 1, "a belief's mean that is not finite"),
        ("mine:certain", 1, "a sigma that is not above zero"),
        ("mine:number", 2, "is no method"),
        ("phys2real.control.estimators:EnsembleEstimator", 2, "Give Method(estimator=EnsembleEstimator)"),
        ("phys2real.control.policies:Baseline", 2, "Give Method(policy=Baseline)"),
        ("mine:absent", 2, "has no attribute 'absent'"),
        ("yours:method", 2, "No module named 'yours'"),
        ("mine.py", 2, "Choose one of: privileged"),
    ],
)
def test_a_faulty_method_gets_one_line_that_names_it_and_leaves_no_folder(capfd, method, status, cause):
    options = ["--scenarios", "top", "--episodes", "2", "--seconds", "2"]
    assert main(["eval", "tblock", "--methods", method, *options]) == status
    errors = capfd.readouterr().err
    assert method in errors.splitlines()[-1] and cause in errors.splitlines()[-1]
    assert "Traceback" not in errors
    assert not Path("evals").exists()


def test_a_program_registers_a_method_by_name_and_cannot_replace_a_built_in_one():
    register_method(name := f"plain-{uuid.uuid4().hex}", Method())  # a name cannot be unregistered
    ours, theirs = (Controller.load("tblock", PRIOR, method) for method in ("vlm", name))
    for controller in (ours, theirs):
        controller.reset((0.5, -0.2, 0))
    assert theirs.step((0.5, 0.2, 1), (0.4, 0.3)) == ours.step((0.5, 0.2, 1), (0.4, 0.3))
    with pytest.raises(InputError, match="already"):
        register_method("filter", Method())


def install(folder, *entry_points):
    """Make the module `mine` an installed package that declares these methods."""
    (info := folder / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join(["[phys2real.methods]", *entry_points]))
    sys.path.append(str(folder))


def test_an_installed_package_adds_a_method_through_its_entry_point(tmp_path):
    install(tmp_path, "oracle = mine:knows", "wild = mine:nan_belief")
    oracle, wild = (Controller.load("tblock", PRIOR, method) for method in ("oracle", "wild"))
    for controller in (oracle, wild):
        controller.reset((0.5, -0.2, 0))
    oracle.step((0.5, 0.2, 1), (0.4, 0.3))
    assert oracle.belief.mean == (0.0, 0.061)
    with pytest.raises(Phys2RealError, match="'wild' gave a belief's mean"):
        wild.step((0.5, 0.2, 1), (0.4, 0.3))
    with pytest.raises(InputError, match="probe, mpc, diffusion, oracle, wild"):
        Controller.load("tblock", PRIOR, "orakel")


@pytest.mark.slow
def test_a_nan_stops_the_simulated_arm_and_the_deployment(capfd):
    assert main(["deploy", "tblock", "--robot", "sim", "--method", "mine:nan", "--trials", "2", "--json"]) == 1
    printed = capfd.readouterr()
    assert [trial["stop"] for trial in json.loads(printed.out)["trials"]] == ["policy_error"]
    assert "'mine:nan' gave a target that is not finite" in printed.err.splitlines()[-1]


def test_a_users_own_method_may_be_called_probe(tmp_path):
    assert find_method("probe").probes
    install(tmp_path, "probe = mine:knows")
    assert not find_method("probe").probes
