"""The shipped agents: one file per method, written against the public API alone."""

from importlib import import_module
from pkgutil import iter_modules

# All register here, in one order, whichever of them is asked for first.
for _module in iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)
