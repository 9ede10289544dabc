"""The algorithms that `isaaclab train` runs. Their checkpoints also keep the curriculum's progress.

Isaac Lab's curricula follow the environment's count of control steps, which starts at zero in each process. Its
commands accept no other runner, so the algorithm is the only place that sees both the environment and the checkpoint.
"""

from typing import Any

from rsl_rl.algorithms import PPO
from rsl_rl.env import VecEnv
from tensordict import TensorDict

from phys2real.learning.adaptation import Adaptation
from phys2real.learning.ppo import MuonPPO


class ResumesCurriculum:
    """A mixin for an rsl-rl algorithm: when it resumes its iterations, the environment resumes its count of steps."""

    _env: Any
    _steps_per_iteration: int

    @classmethod
    def construct_algorithm(cls, obs: TensorDict, env: VecEnv, cfg: dict[str, Any], device: str) -> Any:
        algorithm = super().construct_algorithm(obs, env, cfg, device)  # type: ignore[misc]
        algorithm._env = env.unwrapped
        algorithm._steps_per_iteration = cfg["num_steps_per_env"]
        return algorithm

    def save(self) -> dict[str, Any]:
        progress = {"control_steps": self._env.common_step_counter, "com_noise": self._env.task.com_noise}
        return super().save() | progress  # type: ignore[misc]

    def load(self, loaded_dict: dict[str, Any], load_cfg: dict[str, bool] | None, strict: bool) -> bool:
        """A checkpoint with no count, such as a run's, is taken to have had iterations as long as the present ones."""
        resumes = super().load(loaded_dict, load_cfg, strict)  # type: ignore[misc]
        if resumes:
            estimate = loaded_dict["iter"] * self._steps_per_iteration
            self._env.common_step_counter = loaded_dict.get("control_steps", estimate)
            self._env.curriculum_manager.compute()
        return resumes


class ResumingMuonPPO(ResumesCurriculum, MuonPPO):
    """The learner of the teacher and of the baseline."""


class ResumingAdaptation(ResumesCurriculum, Adaptation):
    """The learner of the students."""


class ResumingPPO(ResumesCurriculum, PPO):
    """rsl-rl's own PPO."""
