import numpy as np
import pytest

from phys2real import Belief, Controller, InputError, evaluate, imitate
from phys2real.commands.main import main
from phys2real.control.policies import ActionChunks
from phys2real.core.episode import Episode
from phys2real.core.logs.writing import write_episode
from phys2real.geometry.poses import within
from phys2real.learning.imitation import Demonstration, demonstrations_of
from phys2real.runs.run import ConfiguredRun


def test_mpc_reaches_the_goal_with_none_of_the_runs_networks(simulate, run_copy):
    for graph in run_copy.glob("*.onnx"):
        graph.unlink()
    episodes = simulate("mpc", 4, 100, run=ConfiguredRun.open(run_copy))
    assert all(within(episode.true_pose[-1], episode.goal, (0.03, 0.35)) for episode in episodes)


def test_diffusion_keeps_both_ways_that_were_shown_and_does_not_average_them(tblock):
    from phys2real.learning.diffusion import Chunking, learn

    def passing(side):
        """From the same place, the rod leaves to one side or the other."""
        rod = np.column_stack([0.02 * side * np.arange(4), np.full(4, -0.2)])
        return Demonstration(np.zeros((4, 3)), rod, rod + np.array([0.02 * side, 0.0]))

    graph = learn(tblock, [passing(1), passing(-1)], 400, 0, lambda done: None, Chunking(2, 1))
    start = np.zeros((1, 3)), np.array([[0.0, -0.2]]), np.zeros((1, 3))
    moves = np.array([ActionChunks(graph, seed).next_target(*start)[0, 0] for seed in range(40)])
    assert 10 <= (moves > 0).sum() <= 30
    assert np.median(np.abs(moves)) == pytest.approx(0.02, abs=0.004)


def test_imitate_adds_the_method_to_a_copy_of_the_run_for_that_object_alone(simulate, tmp_path, capfd):
    for number, episode in enumerate(simulate("vlm", 10, 20)):
        write_episode(tmp_path / f"log {number}.CSV", episode, number)
    with pytest.raises(InputError, match="phys2real imitate"):
        Controller.load("any", object="tblock", method="diffusion")

    out = tmp_path / "run"
    assert main(["imitate", str(tmp_path), "--object", "tblock", "--steps", "20", "--out", str(out)]) == 0
    assert "from 10 demonstrations" in capfd.readouterr().out
    for method in ("diffusion", "vlm"):
        controller = Controller.load(out, Belief((0, 0), (0.02, 0.02)), method, object="tblock")
        controller.reset((0.5, -0.2, 0.0))
        assert controller.step((0.5, 0.2, 0.0), (0.5, 0.35)) != (0.5, 0.35)
    with pytest.raises(InputError, match="for this object"):
        Controller.load(out, object="hammer", method="diffusion")


def pushed(distance, rate=50):
    t = np.arange(0, 4, 1 / rate)
    x = 0.4 + distance * t / 4
    return Episode(t, np.column_stack([x, 0 * t, 0 * t]), np.column_stack([0.3 + 0.05 * t, 0 * t]))


@pytest.mark.parametrize(
    ("episodes", "message"),
    [([pushed(0.2)] * 9, r"9 episode\(s\)\. Give at least 10"), ([pushed(0.002)] * 20, "moves in none")],
)
def test_too_few_or_motionless_demonstrations_are_refused(episodes, message):
    with pytest.raises(InputError, match=message):
        demonstrations_of(episodes, 0.4)


def test_a_log_with_no_targets_shows_where_the_rod_went_in_the_next_period():
    shown, *_ = demonstrations_of([pushed(0.2)] * 10, 0.4)
    assert (shown.target - shown.rod)[:-1] == pytest.approx(np.tile([0.02, 0.0], (len(shown.rod) - 1, 1)))


def test_imitate_takes_of_an_evaluation_only_recorded_successes_of_its_object(tmp_path):
    options = {"methods": "dr", "scenarios": "top", "episodes": 10, "seconds": 1}
    for record, obj, message in (
        (False, "tblock", "--record"),
        (True, "hammer", "not of hammer"),
        (True, "tblock", "No trial"),
    ):
        evaluated = evaluate("tblock", record=record, out=tmp_path / f"{record}-{obj}", **options)
        with pytest.raises(InputError, match=message):
            imitate(evaluated.folder, object=obj, out=tmp_path / "run")
