"""The closed Franka Hand on the arm in Isaac Lab."""

import json

import pytest
import torch

from phys2real.commands.main import main
from phys2real.objects.model import find_object
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.sim.engines import open_engine
from phys2real.task.action import target_to_action
from phys2real.task.settings import TaskSettings

pytestmark = [pytest.mark.isaaclab, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_the_fingers_push_by_their_corner_and_the_hand_keeps_its_height():
    settings = TaskSettings(pusher=Pusher(kind="hand"))
    with open_engine("isaaclab", find_object("tblock"), settings, 1, 100, "cpu") as env:
        task = env.task
        bar = max(y for _, y in task.obj.outline)
        task.script = script = task.conditions.rows(torch.arange(1))
        script.start[:] = torch.tensor([0.5, 0.0, 0.0])
        script.rod_start[:] = torch.tensor([0.5, bar + 0.04])
        script.com[:] = 0.0
        env.reset()
        for step in range(1, 9):
            target = script.rod_start - torch.tensor([0.0, min(0.01 * step, 0.04)])
            env.step(target_to_action(target, env.state))

        scene = env.unwrapped.scene
        robot = scene["robot"]
        assert robot.data.body_mass.torch[0, robot.body_names.index("rod")].item() == pytest.approx(0.73)
        assert env.unwrapped.bodies.rod_tip[0, 2].item() == pytest.approx(TIP_CLEARANCE, abs=0.001)
        # At the block's top the fingers are 21 by 51 mm, and turned by 45°. Their disc would leave 23 mm.
        assert env.state.rod_in_object[0, 1].item() - bar == pytest.approx(0.0253, abs=0.002)


def test_a_shipped_policy_pushes_with_the_hand(capfd, tmp_path):
    (tmp_path / "hand.toml").write_text('[pusher]\nkind = "hand"')
    options = ["--task", str(tmp_path / "hand.toml"), "--out", str(tmp_path / "out"), "--json"]
    options += ["--methods", "filter", "--episodes", "4", "--seconds", "20"]
    assert main(["eval", "tblock", "--engine", "isaaclab", *options]) == 0
    results = json.loads(capfd.readouterr().out)["results"]
    assert sum(result["successes"] for result in results) >= 6
