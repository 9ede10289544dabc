"""The process that `baseline` starts."""

import _thread
import json
import signal
import sys
import threading
from multiprocessing.connection import Connection

from phys2real.core.errors import Phys2RealError
from phys2real.core.plugins import passing_on_output
from phys2real.core.processes import inherited_pipes
from phys2real.runs.info import Phase


def _interrupt_once_closed(pipe: Connection) -> None:
    pipe.poll(None)
    _thread.interrupt_main(signal.SIGTERM)


def main() -> None:
    (pipe,) = inherited_pipes()
    order = json.loads(pipe.recv_bytes())
    sys.path[:] = order["path"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_interrupt_once_closed, args=[pipe], daemon=True).start()

    from phys2real.learning.phases import Session, train_learner  # only now, so that a stop need not wait for torch
    from phys2real.runs.run import Run

    def send(**message: object) -> None:
        pipe.send_bytes(json.dumps(message).encode())

    def report(phase: Phase, done: int, success: float | None) -> None:
        send(phase=phase.name, done=done, success=success)

    try:
        with passing_on_output(lambda text: send(printed=text)):
            train_learner(Run.open(order["folder"], finished=False), "dr", Session("cpu", report, order["logger"]))
    except Phys2RealError as error:
        send(error=str(error))


if __name__ == "__main__":
    main()
