"""The task's manager terms, beside Isaac Lab's own.

The observations and rewards are not here: they are the functions of `phys2real.task`, which both engines use.

Configs import this package before Kit starts, when USD and SciPy must not be loaded yet. So each name in
`__init__.pyi` is imported only once it is used.
"""

from isaaclab.utils.module import lazy_export

lazy_export()
