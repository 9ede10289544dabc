"""pycolmap, imported safely. Every other module takes it from here."""

import signal
import threading

# pycolmap exports a zlib of its own. If the system's is not loaded first, the two mix, and compressing corrupts memory.
import zlib  # noqa: F401

import pycolmap

from phys2real.core.processes import DEBUG

__all__ = ["pycolmap"]

pycolmap.logging.minloglevel = 0 if DEBUG else 3
if threading.current_thread() is threading.main_thread():  # its logger took SIGTERM, to print a stack trace
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
