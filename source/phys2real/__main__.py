"""`python -m phys2real`, which is how torchrun starts it."""

from phys2real.commands.main import main

raise SystemExit(main())
