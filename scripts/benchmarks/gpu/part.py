"""The process of one part: `part.py MODULE:FUNCTION RESULT_FILE ARGUMENTS_IN_JSON`."""

import json
import pkgutil
import sys
import warnings
from pathlib import Path

from benchmarks.gpu.finding import Failed
from phys2real.core.processes import start_warp_quietly
from phys2real.sim.devices import choose_device


def main(function: str, result_file: str, arguments: str) -> None:
    options = json.loads(arguments)
    options["device"] = choose_device(options["device"])
    start_warp_quietly()
    warnings.simplefilter("ignore")
    try:
        result = {"figures": pkgutil.resolve_name(function)(**options)}
    except Failed as failure:
        result = {"figures": failure.figures, "fault": str(failure)}
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
