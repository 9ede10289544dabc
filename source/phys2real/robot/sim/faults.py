"""The faults that the simulated cell can plant. docs/deploy.md lists the stop that each one causes."""

from typing import Literal

Fault = Literal[
    "silence", "frozen", "untracked", "nan", "jump", "lifted", "force", "jam", "dropout", "reflex", "button"
]
