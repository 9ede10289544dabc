"""`phys2real sheet`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

import tyro

from phys2real.commands.output import print_json
from phys2real.commands.scan import require_scan_extra
from phys2real.core.errors import InputError
from phys2real.core.files import require_new_file, write_whole
from phys2real.scanning.options import RULER


@dataclass(frozen=True)
class Sheet:
    """Write the marker sheet that gives `scan` its scale. It fits on A4 and on Letter."""

    out: Annotated[Path, tyro.conf.arg(metavar="FILE")] = Path("sheet.pdf")
    """A new PDF file."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        if self.out.suffix.lower() != ".pdf":
            raise InputError(
                f"The sheet is a PDF, so that it prints at its true size. End --out in .pdf, not {self.out}."
            )
        require_new_file(self.out)
        require_scan_extra()
        from phys2real.scanning.sheet import sheet_pdf

        self.out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(self.out, sheet_pdf())
        if self.json:
            print_json(stdout, {"sheet": str(self.out), "ruler": RULER})
        else:
            print(f"Print {self.out} at 100%, and check that its line is {1000 * RULER:.0f} mm long.", file=stdout)
