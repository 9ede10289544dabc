import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from phys2real import train


@pytest.mark.slow
def test_episodes_that_began_at_a_random_age_are_not_logged(tmp_path):
    """They are short, so their reward would look like a collapse after every resume and at every new phase."""
    (tmp_path / "task.toml").write_text("trial.seconds = 1")
    budget = {"teacher_iterations": 13, "noise_iterations": 1, "student_iterations": 1, "num_envs": 64}
    train("tblock", out=tmp_path / "run", task=tmp_path / "task.toml", verify=False, episodes=1, **budget)
    events = EventAccumulator(str(tmp_path / "run/tensorboard/teacher")).Reload()
    lengths = events.Scalars("Train/mean_episode_length")
    assert min(event.step for event in lengths) in (9, 10)  # the 60th step is the last of iteration 9
    assert min(event.value for event in lengths) > 45  # some start at their goal, and age faster
