"""The presets as data, and the three values that a task file holds."""

import json

import pytest
import torch

from phys2real.runs.run import SHIPPED_RUNS
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.task.file import TaskFile, changed
from phys2real.task.presets import GENERAL, PRESETS
from phys2real.task.settings import GENERAL_TASK
from phys2real.task.terms import GROUPS, observation_terms, reward_terms, termination_terms


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_every_name_in_a_preset_is_a_term(preset):
    settings = TaskFile.model_validate(preset.task_defaults).settings.with_obstacle_terms()
    assert settings.preset is preset
    groups = observation_terms(settings)
    assert tuple(groups) == GROUPS
    assert tuple(term.name for term in groups["policy"]) == preset.observations + preset.obstacle_observations
    assert {term.name: term.weight for term in reward_terms(settings)} == preset.rewards | preset.obstacle_rewards
    assert tuple(termination_terms(settings)) == preset.obstacle_terminations


@pytest.mark.parametrize("variety", [GENERAL_TASK.variety, None], ids=["many objects", "one object"])
def test_obstacles_append_features_and_a_touch_ends_the_episode(tblock, variety):
    free = GENERAL_TASK.model_copy(update={"variety": variety})
    free_env, env = (PlanarEnv(PushTask(tblock, each, 16, "cpu"), 99) for each in (free, free.with_obstacle_terms()))
    assert env.layout["policy"][: len(GENERAL.observations)] == free_env.layout["policy"]

    env.reset()
    _, _, has_ended, extras = env.step(torch.zeros(16, 2))
    assert not has_ended.any()
    for _ in range(30):
        _, _, has_ended, extras = env.step(torch.tensor([[-1.0, 0.0]]).repeat(16, 1))  # straight into the object
        if has_ended.any():
            break
    assert has_ended.any() and torch.equal(has_ended.bool(), extras["failures"]["touched"])


def test_each_key_of_a_task_file_changes_only_its_own_part():
    default = TaskFile()
    table = [[0, -1], [1, -1], [1, 1]]
    for part, keys in {
        "settings": {"rate": 2},
        "protocol": {"trial": {"seconds": 9}},
        "surroundings": {"table": table},
    }.items():
        task = changed(default, keys)
        assert [name for name, value in task if value != dict(default)[name]] == [part]
        assert TaskFile.model_validate(task.model_dump()) == task


def test_a_run_stores_the_task_under_the_files_own_keys():
    stored = json.loads((SHIPPED_RUNS / "any" / "run.json").read_text())["settings"]
    assert stored.keys() <= TaskFile.model_validate(stored).model_dump().keys()
    assert not {"twin", "corridors", "terminations"} & TaskFile().model_dump().keys()
