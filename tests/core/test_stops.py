"""The list of stop conditions, against the code that raises them and the records that store them."""

import re
from pathlib import Path

import pytest
from pydantic import ValidationError

import phys2real
from phys2real.core.stops import STOP_CONDITIONS, outcome_in_words
from phys2real.hardware.records import TrialRecord

RELEASED_NAMES = (
    "settled time_limit stale_pose untracked implausible_pose tipped pose_jump rod_in_object object_outside "
    "object_moved touched edge intrusion no_route policy_stalled policy_dead policy_error force scraping singularity "
    "target_to_arm loop_stalled reflex user_stop arm_error log_error interrupted terminated unfinished"
)


def test_every_listed_condition_has_a_check_and_every_check_is_listed():
    source = "".join(path.read_text() for path in Path(phys2real.__file__).with_name("hardware").rglob("*.py"))
    raised = set(re.findall(r'\bStop\(\s*"(\w+)"', source))
    assert sorted(raised) == sorted(each.name for each in STOP_CONDITIONS if each.kind != "simulation")


def test_a_record_takes_every_released_name_and_no_unknown_one():
    for name in RELEASED_NAMES.split():
        assert TrialRecord(number=1, started="", stop=name).stop == name
    with pytest.raises(ValidationError, match="no stop condition"):
        TrialRecord(number=1, started="", stop="forec")


def test_every_stop_has_words_and_a_success_is_never_named_by_its_stop():
    for stop in (condition.name for condition in STOP_CONDITIONS):
        assert outcome_in_words(True, stop) == "succeeded"
        assert re.fullmatch(
            rf"ran out of time|ended off the goal|stopped because .+ \({stop}\)", outcome_in_words(False, stop)
        )
    assert outcome_in_words(False, "my_own") == "stopped (my_own)"
    assert outcome_in_words(None, None) == "has no known outcome"
