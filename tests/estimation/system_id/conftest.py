import functools
import json

import pytest
from planted.catalogue import Plan
from planted.logs import write_planar_log

from phys2real.commands.main import main
from phys2real.estimation.gaussian_sum import FilterBudget


@pytest.fixture(scope="module", autouse=True)
def smaller_filter():
    """These tests run the filter hundreds of times, so it gets a third of its budget."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "phys2real.estimation.filter.OFFLINE_BUDGET",
            FilterBudget(components=10, window=96, relinearised=96, rounds=2),
        )
        yield


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """A planar log with one flaw. tests/tasks and tests/hardware have those from the other two simulators."""
    folder = tmp_path_factory.mktemp("planted")

    @functools.cache
    def log(kind="clean", size=0.0, seed=11, name="tblock", is_dense=True, seconds=14):
        plan = Plan(f"{name}-{kind}-{size}-{seed}-{is_dense}-{seconds}", None, kind, size, name, seed)
        return write_planar_log(plan, folder, seconds, is_dense), plan

    return log


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """A command's JSON; or, given a status, its one line."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capfd.readouterr()
        found, printed = main([*map(str, arguments), "--json"]), capfd.readouterr()
        assert found == status, printed.err
        if not status:
            return json.loads(printed.out)
        assert (printed.out, len(printed.err.splitlines())) == ("", 1)
        return printed.err

    return run
