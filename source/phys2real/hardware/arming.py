"""The questions to the person who stands beside a real arm.

The arm moves only once the operator has typed `move`, and any stop disarms it. Piped input can arm it only once. After
a reflex, nothing moves until the operator types `recover` and then `move`.
"""

from phys2real.core.errors import InputError
from phys2real.core.terminal import ask, at_terminal

ARMING_WORD = "move"
RECOVERY_WORD = "recover"
ENDING_WORD = "end"


class NotArmedError(InputError):
    """The operator has declined to arm the arm, or nobody is there to ask."""


class Operator:
    """Asks the operator on standard input, and remembers whether the arm is armed."""

    def __init__(self) -> None:
        self.is_armed = False
        self.instructions = "Clear the cell and keep a hand at the stop button."
        """What the operator is asked to do before arming."""
        self._has_been_asked = False

    def arm(self) -> None:
        """Wait until the operator arms the arm, or else raise `NotArmedError`."""
        question = f"{self.instructions} Type {ARMING_WORD} to start the arm, or {ENDING_WORD}:"
        # A pipe answers at once, wherever the operator's hands are, so it is asked only once.
        while not self.is_armed and (at_terminal() or not self._has_been_asked):
            self._has_been_asked = True
            answer = ask(question)
            if answer is None or answer.lower() == ENDING_WORD:
                break
            self.is_armed = answer.lower() == ARMING_WORD
        if not self.is_armed:
            raise NotArmedError(f"The arm was not armed, so nothing moved. To start it, type {ARMING_WORD}.")

    def wants_recovery(self, problem: str) -> bool:
        """Whether the operator asks to clear the reflex that these sentences describe."""
        return (ask(f"{problem} Then type {RECOVERY_WORD} to clear it:") or "").lower() == RECOVERY_WORD

    def intervention(self) -> str | None:
        """What anyone did to the arm or the objects in the last trial, or None. Only a terminal is asked."""
        while at_terminal():
            answer = (ask("Did anyone touch the arm or the object in that trial? [y/N]") or "no").lower()
            if answer in ("y", "yes"):
                return ask("How?") or "touched the arm or the object"
            if answer in ("n", "no"):
                break
        return None

    def release_button(self) -> None:
        """Wait for the stop button's release. Until then, an arm refuses to take its own payload back."""
        ask("Release the stop button and press Enter, so that the arm gets its own payload back. It will not move:")
