"""The other end of `aside`."""

import _thread
import json
import os
import signal
import threading
from multiprocessing.connection import Connection

from phys2real.children import inherited_pipes
from phys2real.errors import Phys2RealError


def _interrupt_once_closed(pipe: Connection) -> None:
    pipe.poll(None)
    _thread.interrupt_main(signal.SIGTERM)


def main() -> None:
    (pipe,) = inherited_pipes()
    folder = os.fsdecode(pipe.recv_bytes())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_interrupt_once_closed, args=[pipe], daemon=True).start()

    from phys2real.learning.pipeline import train_learner  # only now, so that a stop need not wait for torch
    from phys2real.runs.run import Run

    def send(**message: object) -> None:
        pipe.send_bytes(json.dumps(message).encode())

    run = Run.open(folder, finished=False)
    try:
        train_learner(run, "dr", "cpu", lambda phase, done, success: send(phase=phase.name, done=done, success=success))
    except Phys2RealError as error:
        send(error=str(error))


if __name__ == "__main__":
    main()
