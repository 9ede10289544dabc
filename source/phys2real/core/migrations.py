"""All conversion of old file formats into the present ones.

| Stored by an earlier release                      | Read through                      |
|---------------------------------------------------|-----------------------------------|
| `run.json` of format 1                            | `run_info_from_format_1`          |
| ONNX graphs of format 1, with no outline digest   | `graph_holds_outline`             |
| a run's `parent/` that lists absent graphs        | `graphs_of_parent`                |
| checkpoints of format 1                           | `network_from_format_1`           |
| an Isaac Lab log's `env.yaml` of format 1         | `isaac_lab_config_from_format_1`  |
| `rod` in a cell or a calibration, up to format 2  | `rod_as_pusher`                   |

Other files have only gained keys, and a record's defaults stand in for those. The constants here describe stored
files, so they must never follow a change to today's defaults. `tests/released` holds a sample of each format.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_1_TASK: dict[str, Any] = {
    "frame": "object",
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
"""The feature by whose sign a network of format 1 reflects the scene: the x of `rod_position`."""


def run_info_from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Add the task and the network that `run.json` left implicit. Damaged content is left for validation to report."""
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


def rod_as_pusher(content: Any) -> Any:
    """Rename the key `rod` of a cell or a calibration to `pusher`. Raises `ValueError` if the content has both.

    A cell file need not state its format, so the key alone tells. `rod` may also describe the Hand, by its `kind`.
    """
    if not isinstance(content, dict) or "rod" not in content:
        return content
    if "pusher" in content:
        raise ValueError("[pusher] says what pushes, so leave out [rod], which is its former name")
    return {"pusher" if key == "rod" else key: value for key, value in content.items()}


def graph_holds_outline(graph: bytes, outline: Sequence[tuple[float, float]]) -> bool:
    """Whether an ONNX graph of format 1 was made for this outline, whose corners it holds as float32 constants."""
    return all(coordinate.tobytes() in graph for coordinate in np.unique(np.array(outline, np.float32)) if coordinate)


def graphs_of_parent(listed: dict[str, str], folder: Path) -> dict[str, str]:
    """Return the checksums of the graphs in a run's `parent/`, which once listed graphs that it did not hold."""
    return {name: digest for name, digest in listed.items() if name == "policy" or (folder / f"{name}.onnx").exists()}


def network_from_format_1(state: dict[str, Any], prefix: str) -> None:
    """Update the state dict of a `MirrorMLP` in place, if it is of format 1.

    Those networks reflect the scene by the sign of one feature, where later ones use a weighted sum. Isaac Lab's
    commands load checkpoints themselves, so the network calls this while it loads.
    """
    flips = state.get(f"{prefix}input_flips")
    if flips is not None and f"{prefix}side_weights" not in state:
        side_weights = flips.new_zeros(len(flips) - 1)
        side_weights[int(state.pop(f"{prefix}side_feature", FORMAT_1_SIDE_FEATURE))] = 1.0
        state[f"{prefix}side_weights"] = side_weights


_FORMAT_1_GROUPS = {
    "policy": [
        f"phys2real.task.observations:{name}"
        for name in """turn_to_goal rod_gap reaches rod_bearing rod_at_edge object_room goal_distance rod_position
        contact_normal goal_far goal_near base_direction unfinished_move push_effect turn_size""".split()  # noqa: SIM905
    ],
    "com": ["phys2real.task.observations:com"],
    "true_com": ["phys2real.task.observations:true_com"],
    "privileged": [f"phys2real.task.observations:true_{name}" for name in ("contact", "response", "error")],
    "transition": ["phys2real.task.transitions:transition"],
}
_FORMAT_1_REWARDS = {
    "progress": ["progress"],
    "at_goal": ["success", "nearness"],
    "stay_close": ["rod_distance"],
    "keep_room": ["object_crowding", "rod_crowding"],
}


def isaac_lab_config_from_format_1(env: dict[str, Any]) -> dict[str, Any]:
    """Add the task and the terms that an Isaac Lab log's `env.yaml` left implicit. A later format is unchanged.

    In format 1, one term stood for a whole observation group, and each reward for one or two of today's.
    """

    def terms_of(name: str, cfg: Any) -> dict[str, Any]:
        function = cfg.get("func") if isinstance(cfg, dict) else None
        if function == "phys2real_tasks.terms:observation":
            paths = _FORMAT_1_GROUPS[cfg["params"]["group"]]
            return {f"{name}.{path.partition(':')[2]}": cfg | {"func": path, "params": {}} for path in paths}
        if function == "phys2real_tasks.terms:reward":
            return {
                term: {
                    "func": f"phys2real.task.rewards:{term}",
                    "weight": cfg["weight"] * FORMAT_1_TASK["rewards"][term],
                }
                for term in _FORMAT_1_REWARDS[cfg["params"]["name"]]
            }
        return {name: cfg}

    def spelt_out(section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        return {new: term for name, cfg in section.items() for new, term in terms_of(name, cfg).items()}

    return env | {
        "task": FORMAT_1_TASK | env["task"],
        "observations": {group: spelt_out(terms) for group, terms in env["observations"].items()},
        "rewards": spelt_out(env["rewards"]),
    }
