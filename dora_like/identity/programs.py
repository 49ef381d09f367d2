"""Which program an XP belongs to, so that two programs never share one by chance."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.hooks import lasting_path, sent_code
from dora_like.registry.records import Record


class Program:
    """`name` is MODULE:FUNCTION, and is empty for a program with no file, as in a notebook."""

    def __init__(
        self, function: Callable[..., Any], dora: DoraConfig, name: str, home: str
    ) -> None:
        module = sys.modules.get(home)
        path, spec = getattr(module, "__file__", None), getattr(module, "__spec__", None)
        self.name, self.file = name, ""
        self._registry, self._tops = os.path.realpath(dora.dir), [Path.cwd()]
        self.is_borrower = False  # It uses the XPs of the program that `share_xps_with` names.
        self._others: dict[tuple[str, str], bool] = {}
        self._sent = sent_code(Path.cwd())
        if name or not path:
            return
        file = Path(os.path.realpath(path))
        module_name = spec.name if spec and spec.name != "__main__" else _name_of_script(file)
        self._tops += [file.parent, *file.parents[module_name.count(".") :][:1]]
        self.name = f"{module_name}:{function.__name__ * (home == function.__module__)}"
        if dora.share_xps_with:
            module_name = dora.share_xps_with.removesuffix(".py").replace("/", ".")
            module_name = module_name.partition(":")[0]
            found = next(filter(os.path.isfile, self._places(module_name)), None)
            if found is None:
                raise XPError(f"share_xps_with={dora.share_xps_with!r} names no module or script.")
            self.is_borrower = file != Path(os.path.realpath(found))
            self.name, file = f"{module_name}:", Path(os.path.realpath(found))
        self.file = os.path.relpath(lasting_path(file), self._registry)

    def made(self, record: Record) -> bool:
        (module, _, function), ours = record.program.partition(":"), self.name.partition(":")
        same_function = function == ours[2] or not (function and ours[2])
        return same_function and (module == ours[0] or record.program_file == (self.file or None))

    def is_rival(self, record: Record) -> bool:
        """Whether another program made the XP, and still exists. If it is gone, it became ours."""
        if not (self.name and record.program) or self.made(record):
            return False
        key = record.program, record.program_file
        if key not in self._others:
            module, _, function = record.program.partition(":")
            paths = [self._file_today(record.program_file), *self._places(module)]
            self._others[key] = any(_defines(path, function) for path in paths)
        return self._others[key]

    def _file_today(self, recorded: str) -> Path:
        """A laptop's code is in the tree that it has sent, and not in the remote's `dir`."""
        path = os.path.normpath(f"{self._registry}/{recorded}")
        return Path(self._sent.inside(path) if self._sent else path)

    def _places(self, module: str) -> list[Path]:
        return [top / f"{module.replace('.', '/')}.py" for top in reversed(self._tops)]


def _name_of_script(file: Path) -> str:
    """The name that it would have if it were imported from the top of its project."""
    marks = (".git", "pyproject.toml")
    top = next((up for up in file.parents if any((up / mark).exists() for mark in marks)), None)
    top = top or next(up for up in file.parents if not (up / "__init__.py").exists())
    return ".".join(file.relative_to(top).with_suffix("").parts).removeprefix("src.")


def _defines(path: Path, function: str) -> bool:
    with suppress(OSError):
        pattern = {"<lambda>": "lambda", "": ""}.get(function, rf"def {re.escape(function)}\b")
        return bool(re.search(pattern, path.read_text(errors="replace")))
    return False
