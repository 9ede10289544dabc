import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from phys2real import InputError
from phys2real.learning.checkpoint import read_actor
from phys2real.runs.run import Run

ENV_ID = "phys2real.gym:Phys2Real/Push-v0"


@pytest.mark.filterwarnings("error::UserWarning")
def test_gymnasiums_own_check_passes_without_a_warning():
    check_env(gymnasium.make(ENV_ID, object="hammer", render_mode="rgb_array").unwrapped)


def test_the_shipped_teacher_succeeds_in_the_vector_environment_which_then_resets_itself():
    envs, teacher = gymnasium.make_vec(ENV_ID, num_envs=32, object="tblock"), read_actor(Run.open("tblock"), "teacher")
    observations, _ = envs.reset(seed=0)
    for step in range(1, 61):
        observations, _, terminated, truncated, info = envs.step(teacher(torch.tensor(observations)).detach().numpy())
        assert not terminated.any() and truncated.tolist() == [step == 60] * 32
    assert info["is_success"].sum() >= 28 and observations in envs.observation_space

    _, rewards, _, truncated, info = envs.step(envs.action_space.sample())
    assert not rewards.any() and not truncated.any() and info["is_success"].sum() < 8


def test_a_single_environment_is_a_vector_of_one_and_takes_a_task_file(checkout):
    options = {"task": checkout / "examples/small_table.toml", "tell_com": False}
    one, many = gymnasium.make(ENV_ID, **options), gymnasium.make_vec(ENV_ID, num_envs=1, **options)
    first = one.reset(seed=3)[0]
    assert np.array_equal(first, many.reset(seed=3)[0][0]) and first.shape == (29,)
    assert one.step(np.float32([1, 0]))[1] == many.step([[1, 0]])[1][0]
    assert not np.array_equal(first, one.reset()[0])
    assert one.unwrapped.engine.task.scene.pusher_radius == pytest.approx(0.005)
    with pytest.raises(InputError, match="finite"):
        one.step([np.nan, 0])


def test_a_picture_shows_the_rod_where_it_is():
    env = gymnasium.make(ENV_ID, render_mode="rgb_array")
    seen = []
    for seed in range(4):
        env.reset(seed=seed)
        row, column = np.argwhere((env.render() == (0xD5, 0x5E, 0x00)).all(axis=2)).mean(axis=0)
        seen.append((row, column, *env.unwrapped.engine.state.rod[0].tolist()))
    rows, columns, xs, ys = np.transpose(seen)
    up, left = np.polyfit(xs, rows, 1)[0], np.polyfit(ys, columns, 1)[0]
    assert up == pytest.approx(left, rel=0.02) and up < -300  # pixels to the metre
