"""An Isaac Lab task of one's own."""

from examples.terms import goal_from_rod, spinning
from isaaclab.envs.mdp import action_rate_l2
from isaaclab.managers import ObservationTermCfg, RewardTermCfg
from isaaclab.utils import configclass

from phys2real_tasks import register_task
from phys2real_tasks.env_cfg import TBlockEnvCfg


@configclass
class GentleEnvCfg(TBlockEnvCfg):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.observations.policy.goal_from_rod = ObservationTermCfg(func=goal_from_rod, params={"unit": 0.25})
        self.rewards.spinning = RewardTermCfg(func=spinning, weight=-0.1)
        self.rewards.action_rate = RewardTermCfg(func=action_rate_l2, weight=-0.002)  # one of Isaac Lab's own


def register() -> None:
    register_task("Gentle-Push", f"{__name__}:GentleEnvCfg", "gentle")
