"""Start one of this package's modules in a new interpreter."""

import sys
from pathlib import Path

_PACKAGE_PARENT = Path(__file__).resolve().parents[2]


def module_command(module: str, *arguments: str) -> list[str]:
    """The child runs this very copy of the package, installed or not, from any folder."""
    start = (
        "import importlib.machinery as m, importlib.util as u, runpy, sys;"
        "spec = m.PathFinder.find_spec('unet3d', [sys.argv.pop(1)]);"
        "sys.modules['unet3d'] = package = u.module_from_spec(spec);"
        "spec.loader.exec_module(package);"
        "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    )
    return [sys.executable, "-P", "-c", start, str(_PACKAGE_PARENT), module, *arguments]
