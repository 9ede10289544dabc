"""ONNX graphs that take raw poses and give metres, so that the robot side needs no second copy of the task."""

import io
import warnings
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from phys2real.learning import agents
from phys2real.learning.checkpoint import read_checkpoint
from phys2real.learning.ensemble import Ensemble, pool
from phys2real.learning.mirror import MirrorMLP
from phys2real.runs.run import Graph, Run
from phys2real.task.action import action_to_target
from phys2real.task.observation import COM_SCALE, FRAME_SIZE, Observer, split_frame

FORMAT_VERSION = 1
_FRAME = "object x, y, yaw; rod x, y; last target x, y, in the robot's base frame [m, rad]"
DESCRIPTIONS = {
    "frame": f"(n, 7): {_FRAME}",
    "frames": f"(n, window + 1, 7), oldest first, padded with copies of the first: {_FRAME}",
    "goal": "(n, 3): x, y, yaw in the robot's base frame [m, rad]",
    "com": "(n, 2): the centre of mass in the object's frame [m]",
    "target": "(n, 2): where the rod goes next, in the robot's base frame [m]",
    "mean": "(n, 2): the estimated centre of mass in the object's frame [m]",
    "sigma": "(n, 2): its standard deviation [m]",
}


def read_actor(checkpoint: Path) -> MirrorMLP:
    """From the observation groups, side by side, to an action."""
    actor = read_checkpoint(checkpoint)["actor_state_dict"]
    weights = {name.removeprefix("mlp."): value for name, value in actor.items() if name.startswith("mlp.")}
    features = weights["0.weight"].shape[1] - ("input_flips" in weights)
    mlp = MirrorMLP([False] * features, agents.HIDDEN_LAYERS, agents.ACTIVATION, 2)
    mlp.load_state_dict(weights)
    return mlp


class PolicyGraph(nn.Module):
    def __init__(self, observer: Observer, checkpoint: Path) -> None:
        super().__init__()
        self.observer, self.mlp = observer, read_actor(checkpoint)

    def forward(self, frame: Tensor, goal: Tensor, com: Tensor | None = None) -> Tensor:
        state = self.observer.state(frame, goal)
        action = self.mlp(state if com is None else torch.cat([state, com / COM_SCALE], dim=-1))
        pose, rod, _ = split_frame(frame)
        return action_to_target(action, pose, rod, self.observer.settings)


class EstimatorGraph(nn.Module):
    def __init__(self, observer: Observer, checkpoint: Path) -> None:
        super().__init__()
        weights = read_checkpoint(checkpoint)["ensemble_state_dict"]
        self.observer = observer
        self.ensemble = Ensemble(*weights["encoder.weights.0"].shape[::2])
        self.ensemble.load_state_dict(weights)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        transitions = self.observer.transitions(frames)
        mean, variance = pool(*self.ensemble.predict(self.ensemble.evidence(transitions[None]).sum(dim=-1)))
        return mean * COM_SCALE, variance.sqrt() * COM_SCALE


def export_graphs(run: Run) -> dict[Graph, bytes]:
    observer = Observer(run.obj, run.settings)
    state = {"frame": torch.rand(2, FRAME_SIZE), "goal": torch.rand(2, 3)}
    frames = {"frames": torch.rand(2, run.settings.window + 1, FRAME_SIZE)}
    teacher = PolicyGraph(observer, run.final_checkpoint("teacher"))
    return {
        "policy": _to_onnx(teacher, {**state, "com": torch.rand(2, 2)}, ["target"]),
        "dr": _to_onnx(PolicyGraph(observer, run.final_checkpoint("dr")), state, ["target"]),
        "estimator": _to_onnx(EstimatorGraph(observer, run.final_checkpoint("students")), frames, ["mean", "sigma"]),
    }


def _to_onnx(module: nn.Module, inputs: dict[str, Tensor], outputs: list[str]) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter takes a second where the default takes many, and embeds no source paths.
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: {0: "n"} for name in (*inputs, *outputs)},
            opset_version=18,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    for node in model.graph.node:
        node.ClearField("name")
    for value in (*model.graph.input, *model.graph.output):
        value.doc_string = DESCRIPTIONS[value.name]
    onnx.helper.set_model_props(model, {"format_version": str(FORMAT_VERSION)})
    return model.SerializeToString()
