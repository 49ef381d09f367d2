from importlib import import_module
from typing import Any

from dora_like.programs.argparse.main import ArgparseMain, argparse_main
from dora_like.programs.main import DecoratedMain

__all__ = ["ArgparseMain", "DecoratedMain", "argparse_main"]


def _load_main(full_name: str) -> Any:
    """Dora's pickles of a `main` name this function."""
    module, _, name = full_name.rpartition(".")
    return getattr(import_module(module), name)
