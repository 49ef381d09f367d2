"""Python imports this as it starts, if an attempt has put this folder on PYTHONPATH.

It starts the observer, and then imports the `sitecustomize` that it hides. Any Python can run it.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _observe():  # type: ignore[no-untyped-def]
    # It gets a name of its own, since this Python may have no dora_like, or another release.
    package = type(sys)("_xp_startup")
    package.__path__ = [os.path.dirname(_HERE)]
    sys.modules[package.__name__] = package
    # The project's folder is on the path too, and may have a `random.py` or a `types.py`.
    path, standard = sys.path[:], os.path.dirname(os.__file__)
    sys.path.sort(key=lambda entry: not entry.startswith(standard) or "-packages" in entry)
    try:
        __import__("_xp_startup.child", fromlist=["start"]).start()
    finally:
        sys.path[:] = path
    sys.modules["_xp_startup.working"].import_the_snapshot()


def _import_the_hidden_one():  # type: ignore[no-untyped-def]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    if os.environ.get("XP_OBSERVED") and hasattr(sys, "addaudithook"):
        _observe()
finally:
    _import_the_hidden_one()
