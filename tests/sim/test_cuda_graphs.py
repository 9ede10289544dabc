"""Captured graphs against the functions themselves."""

import itertools

import numpy as np
import pytest
import torch

from phys2real.sim.cuda_graphs import EAGER_VARIABLE, STARTING_CALLS, Graphed, fallbacks
from phys2real.sim.tracing import OperatorTrace

CALLS = STARTING_CALLS + 4


@pytest.fixture(autouse=True)
def nothing_was_said_before():
    fallbacks.clear()


def walker(device, calls=None):
    """A function with state, random numbers, views, a factory and a gradient."""
    generator = torch.Generator(device).manual_seed(0)
    position = torch.zeros(5, 3, device=device)

    def walk(step, scale=1.0):
        if calls is not None:
            calls.append(scale)
        position.add_(scale * step * torch.randn(5, 3, generator=generator, device=device))
        point = position.clone().requires_grad_()
        (gradient,) = torch.autograd.grad((1 - point.T[:2].tanh()).square().sum(), point)
        return {"gradient": gradient, "far": position.norm(dim=1) > 1, "view": step[0], "ones": torch.ones_like(step)}

    return walk


def test_a_replay_gives_the_functions_results_in_memory_of_their_own_and_runs_none_of_its_python(device):
    calls = []
    eager, graphed = walker(device), Graphed(walker(device, calls), "the walk", device)
    steps = torch.rand(CALLS, 5, 3, device=device)
    expected, found = ([function(step) for step in steps] for function in (eager, graphed))
    torch.testing.assert_close(found, expected)
    assert graphed.is_replaying
    assert len(calls) <= STARTING_CALLS + 1  # a capture runs it too


def test_a_changed_number_or_shape_is_never_replayed_with_the_old_one(device):
    graphed = Graphed(lambda values, power: values**power, "the power", device)
    for size, power in [(3, 2)] * CALLS + [(3, 3)] * CALLS + [(4, 3)] * CALLS:
        values = torch.rand(size, device=device)
        assert torch.allclose(graphed(values, power), values**power)
    assert graphed.is_replaying


def with_state_in_python():
    counter = itertools.count(1)
    return lambda values: values * next(counter)


def with_a_replaced_tensor():
    state = {"total": torch.zeros(3)}

    def add(values):
        state["total"] = state["total"] + values
        return state["total"]

    return add


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (with_state_in_python, "other values"),
        (with_a_replaced_tensor, "other values"),
        (lambda: lambda values: values * values.sum().item(), "calls `item` (line"),
        (lambda: lambda values: torch.from_numpy(np.sin(values.numpy())), "calls `numpy` (line"),
    ],
)
def test_a_function_that_cannot_be_replayed_says_so_once_and_stays_right(make, reason, capsys):
    for _ in range(2):
        eager, graphed = make(), Graphed(make(), "my term", "cpu")
        for values in torch.rand(CALLS, 3):
            assert torch.equal(graphed(values), eager(values))
    (line,) = capsys.readouterr().err.splitlines()
    assert "Running my term eagerly" in line and reason in line


@pytest.mark.parametrize("fails", ["to be made", "when it runs"])
def test_a_failed_capture_loses_no_call_and_no_random_number(fails, monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(
        "phys2real.sim.cuda_graphs.replay_on_cpu", broken if fails == "to be made" else lambda *_: broken
    )
    eager, graphed = walker("cpu"), Graphed(walker("cpu"), "the walk", "cpu")
    for step in torch.rand(CALLS, 5, 3):
        torch.testing.assert_close(graphed(step), eager(step))
    assert "could not be captured as a graph (RuntimeError: operation not permitted" in capsys.readouterr().err


def test_the_variable_turns_capture_off(monkeypatch):
    monkeypatch.setenv(EAGER_VARIABLE, "1")
    calls = []
    graphed = Graphed(walker("cpu", calls), "the walk", "cpu")
    for step in torch.rand(CALLS, 5, 3):
        graphed(step)
    assert len(calls) == CALLS


WAITING = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "a mask as an index": lambda x: x[x > 0],
    "a list as an index": lambda x: x[:, [0, 1]],
    "a number at indices": lambda x: x.__setitem__(x[0].long(), 1.0),
    "a constant": lambda x: x.new_tensor([1.0, 2.0]),
    "inverse": lambda x: torch.inverse(x + 3 * torch.eye(3, device=x.device)),
    "Normal": lambda x: torch.distributions.Normal(x, x + 1, validate_args=False).sample(),
}
NOT_WAITING = {
    "where": lambda x: torch.where(x > 0, x, 0.0),
    "indices": lambda x: x[x[0].long()],
    "a number in a slice": lambda x: x.__setitem__(slice(1), 1.0),
    "masked_fill": lambda x: x.masked_fill_(x > 0, 1.0),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WAITING | NOT_WAITING)
def test_waits_are_known_without_a_gpu(name, mode):
    values = torch.rand(3, 3)
    with mode(), OperatorTrace().watching() as trace:
        (WAITING | NOT_WAITING)[name](values)
    assert bool(trace.waits) == (name in WAITING)
