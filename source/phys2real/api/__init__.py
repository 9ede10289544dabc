"""What the commands do, as functions. The package `phys2real` exports them."""
