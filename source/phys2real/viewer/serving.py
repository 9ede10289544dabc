"""The web server behind every page. It serves its own files, and nothing from the internet."""

import ipaddress
import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from phys2real.core.errors import InputError
from phys2real.core.processes import STDOUT, dropped
from phys2real.core.terminal import note

if TYPE_CHECKING:
    import viser

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8080
_NUMBER_BOXES = Path(__file__).with_name("number_boxes.js")


@dataclass(frozen=True)
class Address:
    """Where a page is served. If the port is busy, the next free one is taken."""

    host: str = LOOPBACK
    port: int = DEFAULT_PORT

    def require_usable(self) -> None:
        """Refuse an address that is not this machine's, and warn of one that others can reach."""
        if not 1024 <= self.port <= 64_000:
            raise InputError(f"--port must be from 1024 to 64000, not {self.port}.")
        try:
            with socket.create_server((self.host, 0)) as probe:
                bound, _ = probe.getsockname()
        except (OSError, UnicodeError, TypeError):
            raise InputError(
                f"Cannot listen on {self.host!r:.80}. Give an IPv4 address of this machine as --host."
            ) from None
        if not ipaddress.ip_address(bound).is_loopback:
            note(
                f"Warning: anyone who can reach {bound} can use this page; it has no password. An SSH tunnel is safer."
            )

    def announce(self, port: int) -> str:
        """Tell the user where the page is, now that it has this `port`, and return its URL."""
        url = f"http://{self.host}:{port}"
        note(f"Port {self.port} is busy. " * (port != self.port) + f"Open {url} in a browser.")
        return url


@contextmanager
def serving(address: Address, title: str) -> Iterator["viser.ViserServer"]:
    """Run a server for the block. Every tab has this `title` and shows the same scene, and tabs may come and go."""
    import viser
    from viser._messages import RunJavascriptMessage

    with dropped(STDOUT):
        server = viser.ViserServer(address.host, address.port, label=title, verbose=False)
    try:
        server.request_share_url = lambda verbose=True: None  # it would open a public tunnel
        server.gui.configure_theme(show_logo=False, show_share_button=False)
        server.gui.main_panel.dock_right()
        # viser has no public way to name the tab or to run a script. This is how it loads its own plotting library.
        script = f"document.title = {json.dumps(title)};\n{_NUMBER_BOXES.read_text()}"
        server.gui._websock_interface.queue_message(RunJavascriptMessage(script))
        yield server
    finally:
        with dropped(STDOUT):
            server.stop()
