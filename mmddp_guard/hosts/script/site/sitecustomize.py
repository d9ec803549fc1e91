"""Python imports this as it starts. It brings the guard in, and leaves no trace on the path."""

import importlib
import os
import sys


def _import_package(folder: str) -> None:
    """Import the guard from its folder. On ``sys.path``, its neighbours would hide others."""
    from importlib import util

    spec = util.spec_from_file_location('mmddp_guard', os.path.join(folder, '__init__.py'))
    if spec is not None and spec.loader is not None and spec.name not in sys.modules:
        sys.modules[spec.name] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def _main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    if sys.hexversion >= 0x03070000:  # a launcher's helper may run on the system's older Python
        _import_package(os.path.abspath(os.path.join(here, *[os.pardir] * 3)))
        importlib.import_module('mmddp_guard.hosts.script').activate()

    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the user's or the system's, which this one hides
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == 'sitecustomize':
    _main()
