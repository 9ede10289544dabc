"""`phys2real scan`."""

import importlib.util
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import platformdirs
import tyro

from phys2real.commands.import_mesh import check_object_options, print_summary, summary_json, summary_lines
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import new_folder, require_writable, sole_user
from phys2real.core.processes import start_warp_quietly
from phys2real.core.reports import REPORT_FILE
from phys2real.core.terminal import Progress, note
from phys2real.core.text import printable
from phys2real.scanning.options import RULER, Options

if TYPE_CHECKING:
    from phys2real.scanning.pipeline import Scanned


def require_scan_extra() -> None:
    """Refuse to go on without the libraries of the `scan` extra."""
    missing = [name for name in ("av", "cv2", "gsplat", "pycolmap") if importlib.util.find_spec(name) is None]
    if missing:
        raise Phys2RealError(
            f"Scanning needs {', '.join(missing)}. Use scripts/run, or in a checkout: uv pip install -e '.[scan]'"
        )


def _require_range(flag: str, value: int | None, low: int, high: int) -> None:
    if value is not None and not low <= value <= high:
        raise InputError(f"{flag} must be from {low} to {high:,}, not {value}.")


@dataclass(frozen=True)
class ComputingOptions:
    """Where a scan is computed. They are a group so that the help lists them last."""

    work: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """Where finished stages are kept. If left out: in your cache folder."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where masks and the splat are computed."""


@dataclass(frozen=True)
class Scan:
    """Turn a video or photos of an object into an object folder, at true scale."""

    footage: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="VIDEO|FOLDER")]
    """An MP4 or MOV file, or a folder of photos."""
    mass: Annotated[float, tyro.conf.arg(metavar="KG")]
    """What the object weighs, in kilograms."""
    out: Annotated[Path, tyro.conf.arg(metavar="DIR")]
    """A new folder, or an unchanged scan of the same footage. Its name becomes the object's."""
    options: Annotated[Options, tyro.conf.arg(name="")] = field(default_factory=Options)
    computing: Annotated[ComputingOptions, tyro.conf.arg(name="")] = field(default_factory=ComputingOptions)
    json: bool = False
    """Print one JSON object in place of the summary."""

    def _check(self) -> None:
        options = self.options
        check_object_options(self.mass, options.com_range, options.support_tolerance)
        if options.length is not None and not 0.01 <= options.length <= 1.5:
            raise InputError(f"--length must be from 0.01 to 1.5, in metres, not {options.length:g}.")
        if not RULER / 2 <= options.ruler <= 3 * RULER:
            raise InputError(f"--ruler must be from {RULER / 2:g} to {3 * RULER:g}, in metres, not {options.ruler:g}.")
        if options.box:
            left, top, right, bottom = options.box
            if not (left < right and top < bottom):
                raise InputError("--box takes LEFT TOP RIGHT BOTTOM, in pixels from the top left corner.")
        _require_range("--frames", options.frames, 12, 300)
        _require_range("--steps", options.steps, 1, 10**5)
        _require_range("--seed", options.seed, 0, 2**31 - 1)
        if options.colmap and self.footage.is_file():
            raise InputError("--colmap needs the folder of photos that the model was made of, not a video.")
        if self.computing.work and self.computing.work.resolve().is_relative_to(self.out.resolve()):
            raise InputError("--work must lie outside --out, which is written last and all at once.")

    def run(self, stdout: TextIO) -> None:
        self._check()
        require_scan_extra()
        from phys2real.scanning.frames import footage_digest
        from phys2real.scanning.stages import Stages, is_untouched_scan

        digest = footage_digest(self.footage)
        work = self.computing.work or platformdirs.user_cache_path("phys2real") / "scans" / digest
        require_writable(work, "Choose another --work.")
        with (
            new_folder(self.out, replaces=lambda folder: is_untouched_scan(folder, digest)) as folder,
            sole_user(work, f"Another process is scanning in {work}. Wait for it, or choose another --work."),
            Progress() as progress,
        ):
            note(f"Finished stages are kept in {work}")
            from phys2real.scanning.pipeline import write_scan
            from phys2real.scanning.reconstruction import reconstruct
            from phys2real.sim.devices import choose_device

            start_warp_quietly()
            device = choose_device(self.computing.device)
            stages = Stages(work, on_kept=lambda name: note(f"{name}: kept from before"))
            reconstruction = reconstruct(self.footage, digest, self.options, device, stages, progress.show)
            name = printable(self.out.resolve().name)
            scanned = write_scan(reconstruction, digest, folder, name, self.mass, self.options, progress.show)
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
