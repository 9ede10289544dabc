"""Ending within the few seconds that Docker or a cloud's spot market allows after SIGTERM."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from phys2real.core.errors import Phys2RealError
from phys2real.core.text import printable

GRACE_SECONDS = 7.0


@contextmanager
def prompt_stop(message: str) -> Iterator[None]:
    """After SIGTERM or Ctrl-C, fail with `message`: by unwinding the block, or after `GRACE_SECONDS` without.

    Python cannot raise while a library compiles a kernel or waits for another rank, but a thread still hears it.
    """
    listener, speaker = socket.socketpair()
    speaker.setblocking(False)
    unwound = threading.Event()
    stderr = os.dup(2)  # the block may redirect the real one

    def watch() -> None:
        while heard := listener.recv(1):
            if heard[0] in (signal.SIGTERM, signal.SIGINT) and not unwound.wait(GRACE_SECONDS):
                os.write(stderr, f"phys2real: {printable(message)}\n".encode())
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    previous = signal.set_wakeup_fd(speaker.fileno())
    try:
        yield
    except KeyboardInterrupt:
        raise Phys2RealError(message) from None
    finally:
        signal.set_wakeup_fd(previous)
        unwound.set()
        speaker.close()
        watcher.join()
        listener.close()
        os.close(stderr)
