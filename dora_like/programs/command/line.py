"""A command with its keywords: as an XP's arguments, and as the words that are run.

An XP's arguments hold all of it, so that a job or `xp run -f` needs no grid file:

    [OPTION=VALUE ...] -- WORD ... [--xp_set=KEY=JSON ...] [--xp_arg=TEXT ...] [--xp_last=TEXT ...]
"""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from itertools import accumulate
from os import PathLike, fspath
from signal import Signals
from typing import Any

from dora_like.conf import PATH_LISTS, check_folders, check_metrics, is_excluded
from dora_like.errors import XPError, did_you_mean
from dora_like.identity.signature import jsonable, refuse_if_unstable
from dora_like.registry.records import flatten

COMMAND_MAIN = "dora_like.programs.command.main:main"
STYLES = ("--key=value", "--key value", "--dashed-key=value", "--dashed-key value", "key=value")
SET, RAW, LAST = "--xp_set=", "--xp_arg=", "--xp_last="
_PLACEHOLDER = re.compile(r"(?<!\$)\{(folder|sig)\}")  # `${folder}` is Hydra's, or a shell's.
_SHELL_WORDS = re.compile(r"\|\|?|&&?|;|[12&]?>>?(&[12])?|<")


@dataclass
class Options:
    """No part of a signature, but for `cwd`."""

    style: str = STYLES[0]
    exclude: list[str] = field(default_factory=list)
    metrics: str | None = None
    signal: str | None = None
    wandb: bool = False
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    caches: list[str] = field(default_factory=list)
    cwd: str = "."  # From the project's root.

    def excludes(self, key: str) -> bool:
        """A dict is passed as dotted keys, so a pattern that names it covers all of them."""
        names = accumulate(key.split("."), "{}.{}".format)
        return any(is_excluded(name, self.exclude) for name in names)


@dataclass
class CommandLine:
    words: list[str]
    options: Options = field(default_factory=Options)
    keywords: dict[str, Any] = field(default_factory=dict)
    raw: list[str] = field(default_factory=list)  # Words that a grid adds after the command.
    last: list[str] = field(default_factory=list)  # Flags that were typed on top of the keywords.

    @classmethod
    def parse(cls, argv: Sequence[str]) -> "CommandLine":
        if "--" not in argv[:-1]:
            raise XPError(
                "this project has no decorated `main`, so name what to run: "
                'launcher.program("python train.py") in a grid, or `xp launch -- COMMAND`.'
            )
        cut = argv.index("--")
        given = {key: json.loads(text) for key, _, text in (w.partition("=") for w in argv[:cut])}
        line = cls(
            [], Options(**{f.name: given[f.name] for f in fields(Options) if f.name in given})
        )
        for word in argv[cut + 1 :]:
            if word.startswith(SET):
                key, _, text = word.removeprefix(SET).partition("=")
                line.keywords[key.replace("-", "_") if line._is_dashed else key] = json.loads(text)
            elif word.startswith(LAST):
                line.last.append(word.removeprefix(LAST))
            else:
                (line.raw if word.startswith(RAW) else line.words).append(word.removeprefix(RAW))
        return line

    def argv(self) -> list[str]:
        usual = vars(Options())
        options = {key: v for key, v in vars(self.options).items() if v != usual[key]}
        return [
            *(f"{key}={json.dumps(value)}" for key, value in options.items()), "--", *self.words,
            *(f"{SET}{key}={json.dumps(value)}" for key, value in self.keywords.items()),
            *(RAW + word for word in self.raw), *(LAST + word for word in self.last),
        ]  # fmt: skip

    @property
    def _is_dashed(self) -> bool:
        return "dashed" in self.options.style

    def values(self, excluded: bool) -> dict[str, Any]:
        """The keywords that the program gets, and that are or are not excluded."""
        takes_none = self.options.style == "key=value"
        return {
            key: value
            for key, value in sorted(self.keywords.items())
            if self.options.excludes(key) == excluded
            if value is not None or takes_none
        }

    def to_run(self, folder: str, sig: str) -> list[str]:
        filled = {"{folder}": folder, "{sig}": sig}
        flags = [word for pair in self.keywords.items() for word in self._spelt(*pair)]
        words = [*self.words, *self.raw, *flags, *self.last]
        return [_PLACEHOLDER.sub(lambda found: filled[found[0]], word) for word in words]

    def _spelt(self, key: str, value: Any) -> list[str]:
        if self.options.style == "key=value":
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            return [f"{key}={text}"]
        name = key.replace("_", "-") if self._is_dashed else key
        if value is None or isinstance(value, bool):
            # Left out, False would run with the program's default, which may be True.
            return [] if value is None else [f"--{name}" if value else f"--no-{name}"]
        if not isinstance(value, list) and "=" in self.options.style:
            return [f"--{name}={value}"]
        items = value if isinstance(value, list) else [value]
        for item in items:
            if isinstance(item, list | dict) or (isinstance(item, str) and re.match("-.", item)):
                raise XPError(
                    f"{key}={value!r} cannot be written as `--{name} VALUE`: the program would "
                    'misread it. Pass one text, with style="--key=value".'
                )
        return [f"--{name}", *map(str, items)]


def checked(command: Any, **given: Any) -> CommandLine:
    """From what the user wrote."""
    for key in given.keys() - vars(Options()).keys():
        known = [name for name in vars(Options()) if name != "cwd"]
        advice = did_you_mean(key, known) or " Bind the command's own keywords to what it returns."
        raise XPError(f"program() has no option {key}.{advice}")
    options = Options(**given)
    if options.style not in STYLES:
        raise XPError(f"style={options.style!r} must be one of {', '.join(map(repr, STYLES))}.")
    options.exclude = _texts("exclude", options.exclude, "keys or patterns")
    for name in PATH_LISTS:
        setattr(options, name, _texts(name, getattr(options, name), "paths"))
    check_folders("outputs", options.outputs)
    check_folders("caches", options.caches)
    if not isinstance(options.wandb, bool):
        raise XPError(f"wandb={options.wandb!r} must be True or False.")
    if options.metrics is not None:
        options.metrics = getattr(options.metrics, "pattern", options.metrics)
        check_metrics(options.metrics)
    if options.signal is not None:
        name = "SIG" + str(getattr(options.signal, "name", options.signal)).removeprefix("SIG")
        if name not in Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise XPError(
                f"signal={options.signal!r} must name a signal, such as 'USR1' or 'TERM'."
            )
        options.signal = name
    return CommandLine(_words(command), options)


def _texts(option: str, given: Any, kind: str) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, list | tuple) and all(isinstance(one, str) for one in texts)):
        raise XPError(f"{option}={texts!r} must be a list of {kind}.")
    return list(texts)


def _words(command: Any) -> list[str]:
    if isinstance(command, str):
        try:
            words = shlex.split(command.replace("\\\n", " "))
        except ValueError as error:
            raise XPError(f"{command!r} cannot be split into words: {error}.") from None
        if operator := next(
            filter(_SHELL_WORDS.fullmatch, shlex.split(command, posix=False)), None
        ):
            raise XPError(f"no shell reads a command, so `{operator}` means nothing. Use a script.")
    elif isinstance(command, list | tuple) and all(isinstance(w, str | PathLike) for w in command):
        words = list(map(fspath, command))
    else:
        raise XPError(f"program() takes a command line or a decorated main, not {command!r}.")
    if not words or any(word.startswith((SET, RAW, LAST)) or "\0" in word for word in words):
        raise XPError(f"{command!r} is not a command.")
    return words


def keyword_argv(values: Mapping[str, Any]) -> list[str]:
    argv = []
    for key, value in flatten(values).items():
        if not re.fullmatch(r"[^\s=\0-][^\s=\0]*", key) or key.startswith("xp."):
            raise XPError(f"{key!r} cannot be a keyword of a command.")
        refuse_if_unstable(key, value)
        if "\\u0000" in (text := json.dumps(as_it_is_spelt(jsonable(value)))):
            raise XPError(f"{key} holds a NUL character, which no command line can.")
        argv.append(f"{SET}{key}={text}")
    return argv


def as_it_is_spelt(value: Any) -> Any:
    """The text "1" and the number 1 give one command line, so they are one XP."""
    if isinstance(value, str) and re.fullmatch(r"-?\d[\d.e+-]*", value):
        with suppress(ValueError):
            return number if str(number := json.loads(value)) == value else value
    return value
