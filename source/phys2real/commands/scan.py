"""`phys2real scan`, and `phys2real sheet`, which prints its marker sheet."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import platformdirs

from phys2real.commands.config import (
    CommandConfig,
    json_option,
)
from phys2real.commands.import_mesh import mass_option, print_summary, summary_json, summary_lines
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import new_folder, require_new_file, require_writable, sole_user, write_whole
from phys2real.core.options import (
    DeviceRequest,
    device_option,
    option,
)
from phys2real.core.processes import start_warp_quietly
from phys2real.core.reports import REPORT_FILE
from phys2real.core.terminal import Progress, note
from phys2real.core.text import printable
from phys2real.scanning.options import RULER, ScanOptions

if TYPE_CHECKING:
    from phys2real.scanning.export import Scanned


def require_scan_extra() -> None:
    """Refuse to go on without the libraries of the `scan` extra."""
    missing = [name for name in ("av", "cv2", "gsplat", "pycolmap") if importlib.util.find_spec(name) is None]
    if missing:
        raise Phys2RealError(
            f"Scanning needs {', '.join(missing)}. Use scripts/run, or in a checkout: uv pip install -e '.[scan]'"
        )


@dataclass(frozen=True, kw_only=True)
class ScanConfig(ScanOptions, CommandConfig):
    """Turn a video or photos of an object into an object folder, at true scale."""

    LISTED_FIRST = ("json",)

    footage: Path = option("An MP4 or MOV file, or a folder of photos.", metavar="VIDEO|FOLDER", positional=True)
    mass: float = mass_option()
    out: Path = option(
        "A new folder, or an unedited scan of the same footage to replace. Its name becomes the object's name.",
        metavar="DIR",
    )
    work: Path | None = option(
        "Where finished stages are kept, so that a second attempt reuses them. Default: in your cache folder.",
        None,
        metavar="DIR",
    )
    device: DeviceRequest = device_option("Where the masks and the splat are computed.")
    json: bool = json_option()

    def check(self) -> None:
        super().check()
        if self.colmap and self.footage.is_file():
            raise InputError("--colmap needs the folder of photos that the model was made of, not a video.")
        if self.work and self.work.resolve().is_relative_to(self.out.resolve()):
            raise InputError("--work must lie outside --out, which is written last and all at once.")

    def main(self, stdout: TextIO) -> None:
        require_scan_extra()
        from phys2real.scanning.frames import footage_digest
        from phys2real.scanning.stages import Stages, is_untouched_scan

        digest = footage_digest(self.footage)
        work = self.work or platformdirs.user_cache_path("phys2real") / "scans" / digest
        require_writable(work, "Choose another --work.")
        with (
            new_folder(self.out, replaces=lambda folder: is_untouched_scan(folder, digest)) as folder,
            sole_user(work, f"Another process is scanning in {work}. Wait for it, or choose another --work."),
            Progress() as progress,
        ):
            note(f"Finished stages are kept in {work}")
            from phys2real.scanning.export import write_scan
            from phys2real.scanning.reconstruction import reconstruct
            from phys2real.sim.devices import choose_device

            start_warp_quietly()
            device = choose_device(self.device)
            stages = Stages(work, on_kept=lambda name: note(f"{name}: kept from before"))
            reconstruction = reconstruct(self.footage, digest, self, device, stages, progress.show)
            name = printable(self.out.resolve().name)
            scanned = write_scan(reconstruction, digest, folder, name, self.mass, self, progress.show)
        self._print(stdout, scanned, reconstruction.masks_folder)

    def _print(self, stdout: TextIO, scanned: "Scanned", masks: Path) -> None:
        from phys2real.scanning.stages import PHOTOS_FOLDER, SPLAT_FILE

        record = scanned.record
        report = self.out / REPORT_FILE
        photos = self.out / PHOTOS_FOLDER
        scale = "scaled by the marker sheet" if record.scale_from == "sheet" else "scaled by --length"
        lines = [
            *summary_lines(self.out, scanned.imported, scale),
            f"Frames: {len(record.cameras)} of {record.frames} placed; held-out PSNR {record.psnr:.1f} dB",
            f"Masks: {masks}",
            f"Report: {report}",
            f"Photos, for `prior`: {photos}",
        ]
        if not self.json:
            print_summary(stdout, self.out, lines)
            return
        note("\n".join(lines))
        details = {
            "report": str(report),
            "splat": str(self.out / SPLAT_FILE),
            "photos": sorted(str(photo) for photo in photos.iterdir()),
            "masks": str(masks),
            "frames": record.frames,
            "registered": len(record.cameras),
            "psnr": record.psnr,
        }
        print_json(stdout, summary_json(self.out, scanned.imported) | details)


@dataclass(frozen=True, kw_only=True)
class SheetConfig(CommandConfig):
    """Write the printable marker sheet that gives `scan` its scale. It fits on A4 and on Letter."""

    out: Path = option("A new PDF file.", Path("sheet.pdf"), metavar="FILE")
    json: bool = json_option()

    def main(self, stdout: TextIO) -> None:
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
