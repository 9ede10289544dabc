"""Which of torchrun's processes this is. Without torchrun, it is the only one."""

import os
from dataclasses import dataclass

from phys2real.core.errors import InputError


@dataclass(frozen=True)
class Rank:
    """A process's place among the `total` that train together, counted from 0 over all and on its own machine."""

    number: int
    on_this_machine: int
    total: int

    @classmethod
    def of_this_process(cls) -> "Rank":
        if (total := os.environ.get("WORLD_SIZE") or "1") == "1":
            return cls(0, 0, 1)
        if missing := [name for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise InputError(f"WORLD_SIZE is {total}, but {missing[0]} is not set. Start with torchrun, or unset it.")
        return cls(int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), int(total))

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes the run and speaks to the user."""
        return self.number == 0
