"""The same as `phys2real deploy`."""

import sys

from phys2real.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["deploy", *sys.argv[1:]]))
