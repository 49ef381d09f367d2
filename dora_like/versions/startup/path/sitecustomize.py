"""Python imports this as it starts, if an attempt has put this folder on PYTHONPATH, or has linked
this file into a folder that is there (see versions/working/path_links.py).

It starts the observer, and then imports the `sitecustomize` that it hides. Any Python can run it.
"""

import os
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))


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
    ours, path = sys.modules.pop(__name__), sys.path[:]
    sys.path[:] = others = [entry for entry in path if not _leads_here(entry)]
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        for index, entry in enumerate(path):
            if entry not in others:
                sys.path.insert(index, entry)


def _is_our_folder(entry):  # type: ignore[no-untyped-def]
    return entry.endswith("/startup/path") and os.path.realpath(entry) == _HERE


def _leads_here(entry):  # type: ignore[no-untyped-def]
    link = os.path.join(entry, "sitecustomize.py")
    return os.path.islink(link) and os.path.dirname(os.path.realpath(link)) == _HERE


if __name__ == "sitecustomize":  # A program may import each file of a folder that has a link.
    sys.path[:] = [entry for entry in sys.path if not _is_our_folder(entry)]
    try:
        if os.environ.get("XP_OBSERVED") and hasattr(sys, "addaudithook"):
            _observe()
    finally:
        _import_the_hidden_one()
