"""The arm's process's end of its exchange with the policy during a trial."""

import math
from contextlib import suppress
from multiprocessing.connection import Connection

from phys2real.hardware.messages import Answer
from phys2real.hardware.safety import Stop


class PolicyLink[Question]:
    """Asks one question at a time, so that a stopped policy process can never fill the pipe and block the arm.

    An answer may take `timeout` seconds of the arm's clock. `wait` is how long `ask` may block for it, by the wall
    clock, which is 0 on a real arm.
    """

    def __init__(self, pipe: Connection, timeout: float, wait: float) -> None:
        self._pipe = pipe
        self._timeout = timeout
        self._wait = wait
        self.question: Question | None = None
        """The question that has not been answered yet."""
        self.asked_at = -math.inf
        self._deadline = math.inf

    def ask(self, status: Question, now: float, extra_seconds: float = 0.0) -> None:
        """Send a question, at this time of the arm's clock [s]. Its answer may take `extra_seconds` longer."""
        self._deadline = now + self._timeout + extra_seconds
        self.question = status
        self.asked_at = now
        with suppress(OSError):  # `receive` finds the pipe closed
            self._pipe.send(status)
            self._pipe.poll(self._wait * (1 + extra_seconds))  # on a busy machine, planning is slower too

    def receive(self, now: float) -> tuple[Question, Answer] | None:
        """The open question and its answer, if that has come. Raises `Stop` if the policy is late, gone or failed."""
        try:
            answer = self._pipe.recv() if self._pipe.poll() else None
        except (EOFError, OSError):
            raise Stop("policy_dead", "The policy's process ended.") from None
        question = self.question
        if question is None:
            return None
        if answer is None:
            if now > self._deadline:
                raise Stop("policy_stalled", "The policy's process stopped answering. Close other programs.")
            return None
        self.question = None
        if answer.stop is not None:
            raise answer.stop
        return question, answer
