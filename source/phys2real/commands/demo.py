"""`phys2real demo`."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from phys2real.commands.config import (
    CommandConfig,
    host_option,
    port_option,
)
from phys2real.core.options import (
    option,
    push_anyway_option,
)
from phys2real.core.processes import start_warp_quietly
from phys2real.core.terminal import note
from phys2real.core.text import printable
from phys2real.objects.model import find_object, load_object
from phys2real.runs.compatibility import require_pushable_in_task
from phys2real.runs.run import ConfiguredRun
from phys2real.viewer.serving import Address, serving


@dataclass(frozen=True, kw_only=True)
class DemoConfig(CommandConfig):
    """Watch the shipped policy push objects in a browser, and disturb it."""

    object: tuple[str, ...] = option(
        "Object folders to offer besides the stock objects. The first is shown first.", (), metavar="OBJECT..."
    )
    push_anyway: bool = push_anyway_option()
    host: str = host_option()
    port: int = port_option()

    def main(self, stdout: TextIO) -> None:
        with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to end
            self._serve()

    def _serve(self) -> None:
        from phys2real.viewer.demo_objects import DemoObject, stock_objects
        from phys2real.viewer.demo_page import DemoPage

        address = Address(self.host, self.port)
        address.require_usable()
        folders = [find_object(each) for each in self.object]
        run = ConfiguredRun.open("any")
        if not self.push_anyway:
            for folder in folders:
                require_pushable_in_task(run.with_object(folder))
        own = {
            printable(folder.resolve().name): DemoObject(load_object(folder), folder, given)
            for given, folder in zip(self.object, folders, strict=True)
        }
        choices = own | {name: choice for name, choice in stock_objects().items() if name not in own}
        start_warp_quietly()
        with (
            tempfile.TemporaryDirectory(prefix="phys2real-", ignore_cleanup_errors=True) as scratch,
            serving(address, "Phys2Real demo") as server,
        ):
            page = DemoPage(server, run, choices, Path(scratch), self.push_anyway)
            address.announce(server.get_port())
            note("Ctrl-C ends the demo.")
            page.run()
