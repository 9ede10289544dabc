"""`phys2real demo`."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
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
    """Watch the shipped policy push an object or tidy a table in a browser, and disturb it."""

    object: tuple[str, ...] = option(
        "Object folders to offer besides the stock objects. The first is shown first.", (), metavar="OBJECT..."
    )
    task: Path | None = option(
        "A task file (TOML) with [[objects]]. The demo then starts with that table to tidy.", None, metavar="FILE"
    )
    push_anyway: bool = push_anyway_option()
    host: str = host_option()
    port: int = port_option()

    def main(self, stdout: TextIO) -> None:
        with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to end
            self._serve()

    def _serve(self) -> None:
        from phys2real.viewer.demo_base import Demo, InteractivePage
        from phys2real.viewer.demo_objects import DemoObject, stock_objects
        from phys2real.viewer.demo_page import DemoPage
        from phys2real.viewer.demo_table import LETTERS_TASK, TableSimulation
        from phys2real.viewer.demo_table_page import TablePage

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
        table = cache(partial(TableSimulation, run, self.task or LETTERS_TASK, self.push_anyway))
        if self.task is not None:
            table()  # a mistake in the file is refused before a page is served
        with (
            tempfile.TemporaryDirectory(prefix="phys2real-", ignore_cleanup_errors=True) as scratch,
            serving(address, "Phys2Real demo") as server,
        ):
            pages: dict[str, Callable[[], InteractivePage]] = {
                "Push one object": partial(DemoPage, server, run, choices, Path(scratch), self.push_anyway),
                "Tidy a table of several objects": lambda: TablePage(server, table(), self.push_anyway),
            }
            demo = Demo(server, pages if self.task is None else dict(reversed(pages.items())))
            address.announce(server.get_port())
            note("Ctrl-C ends the demo.")
            demo.run()
