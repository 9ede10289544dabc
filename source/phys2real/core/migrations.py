"""What older runs left unsaid. These values describe stored files, so they never follow today's defaults."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_1_TASK: dict[str, Any] = {
    "pusher": {"radius": 0.01, "length": 0.12},
    "near_start_share": 0.2,
    "observations": ["object_frame"],
    "rewards": {
        "progress": 1.0,
        "success": 0.25,
        "nearness": 0.375,
        "rod_distance": -1.25,
        "object_crowding": -2.5,
        "rod_crowding": -12.5,
    },
}
FORMAT_1_RANGES = {"feet_share": 0.0}
FORMAT_1_NETWORK = {"hidden_layers": (128, 128), "activation": "relu"}
FORMAT_1_SIDE_FEATURE = 13
"""The feature by whose sign its networks reflect the scene: the x of `rod_position`."""


def run_info_from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """`run.json`, with the task and the network spelt out. What is damaged is left for validation to name."""
    settings = content.get("settings")
    phases = content.get("phases")
    if not (isinstance(settings, dict) and isinstance(phases, list) and all(isinstance(p, dict) for p in phases)):
        return content
    if isinstance(ranges := settings.get("randomisation"), dict):
        settings = settings | {"randomisation": FORMAT_1_RANGES | ranges}
    return content | {
        "settings": FORMAT_1_TASK | settings,
        "phases": [{"network": FORMAT_1_NETWORK} | phase for phase in phases],
    }


def graph_holds_outline(graph: bytes, outline: Sequence[tuple[float, float]]) -> bool:
    """Whether an ONNX graph of format 1 was made for this outline, whose corners it holds as float32 constants."""
    return all(coordinate.tobytes() in graph for coordinate in np.unique(np.array(outline, np.float32)) if coordinate)


def graphs_of_parent(listed: dict[str, str], folder: Path) -> dict[str, str]:
    """The checksums of the graphs in a run's `parent/`. An older one lists all of the parent's, but holds `policy`."""
    return {name: digest for name, digest in listed.items() if name == "policy" or (folder / f"{name}.onnx").exists()}
