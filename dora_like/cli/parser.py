"""argparse, with our conventions: `_` or `-` in flags, no abbreviations, one-line errors."""

import argparse
import re
from typing import Any, NoReturn

from dora_like.errors import UsageError, did_you_mean

_LONG_FLAG = re.compile(r"--([\w-]+)(=.*)?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """Declare long flags with `_`. A positional named `argv` also gets all that follows `--`."""

    HIDDEN = argparse.SUPPRESS

    def __init__(self, **options: Any) -> None:
        options.setdefault("formatter_class", _Formatter)
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(self._respelt(args), namespace)
        self._refuse(unknown)
        return parsed

    def parse_command(self, argv: list[str]) -> argparse.Namespace:
        """Flags and positionals may come in any order."""
        cut = argv.index("--") if "--" in argv else len(argv)
        takes_argv = any(action.dest == "argv" for action in self._actions)
        ours = self._respelt(argv[:cut]) + ([] if takes_argv else argv[cut:])
        if any(action.nargs == "..." for action in self._actions):
            args, unknown = self.parse_known_args(ours)
        else:
            args, unknown = self.parse_known_intermixed_args(ours)
        self._refuse(unknown, " A program's own flags follow `--`." if takes_argv else "")
        if takes_argv:
            args.argv, args.has_dashes = [*args.argv, *argv[cut + 1 :]], cut < len(argv)
        return args

    def _respelt(self, argv: list[str]) -> list[str]:
        def respell(word: str) -> str:
            match = _LONG_FLAG.fullmatch(word)
            flag = "--" + match[1].replace("-", "_") if match else ""
            return (
                flag + (match[2] or "") if match and flag in self._option_string_actions else word
            )

        return [respell(word) for word in argv]

    def _refuse(self, unknown: list[str], advice: str = "") -> None:
        if unknown:
            word = unknown[0].partition("=")[0]
            nearest = did_you_mean(word, self._option_string_actions)
            advice = nearest + advice or f" See `{self.prog} --help`."
            raise UsageError(f"`{self.prog}` does not take {word}.{advice}")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # With a width given, argparse does not import shutil for every flag that is declared.
        super().__init__(prog, max_help_position=30, width=100)
