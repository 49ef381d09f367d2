"""The files and folders that a config or a command names. Native code may read them unseen."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from dora_like.versions.startup.places import is_an_environment

_WORDS_OF_A_KEY = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_WRITTEN = re.compile(
    r"o|out(put)?s?|save|log(s|ging)?|results?|cache|te?mp|scratch|dump|export|dest(ination)?|dst"
    r"|(out|output|save|log|work|cache|tmp)(dir|path|file)"
)
# A key such as `checkpoint` may name what a program starts from, but `checkpoint_dir` does not.
_WRITTEN_IF_A_FOLDER = re.compile(
    r"(ckpt|checkpoints?|work|runs?|exp|experiments?|wandb|tb|tensorboard|default root)"
    r" (dir|folder|directory|root)"
)
# A shell's command that only writes to its arguments, or the last argument of one that copies.
_WRITING_COMMAND = re.compile(
    r"(?m)(?:^|(?<=[;|&(]))[ \t]*(?:(?:mkdir|tee|touch|rm)[ \t][^\n;|&)]*"
    r"|((?:cp|mv|rsync)[ \t][^\n;|&)]*[ \t])[^\s;|&)]+)"
)
_NO_MEANING = re.compile(r"dir|folder|directory|path|file|root|name|to|base")
_NEVER_INPUTS = ("/dev/", "/proc/", "/sys/")
_SCRATCH = ("/tmp", "/var/tmp")
_MOST_IN_A_LIST = 1000


def is_an_output(key: str) -> bool:
    """Return True if the key plainly says where the program writes, as `trainer.save_dir` does."""
    words = [word.lower() for word in _WORDS_OF_A_KEY.findall(key)]
    meant = [word for word in words if not _NO_MEANING.fullmatch(word)]
    endings = (" ".join(words[-count:]) for count in (2, 3))
    is_a_folder = any(map(_WRITTEN_IF_A_FOLDER.fullmatch, endings))
    return is_a_folder or bool(meant and _WRITTEN.fullmatch(meant[-1]))


def paths(
    values: Iterable[tuple[str, Any]], folders: Sequence[str], absent: list[str] | None = None
) -> list[str]:
    """Return what exists of the paths in these values. A relative one is in the first of `folders`
    that has it. `absent` gets those of which only the beginning exists."""

    @cache
    def entries(folder: str) -> set[str]:
        """Most values are no paths, and one listing costs NFS less than a look for each."""
        with suppress(OSError):
            return {".", "..", *os.listdir(folder)}
        return set()

    found = []
    texts = (text for key, value in values for text in _texts(key, value))
    for text in dict.fromkeys(map(os.path.expanduser, texts)):
        first = text.partition("/")[0]
        tried = [os.path.join(one, text) for one in folders if not first or first in entries(one)]
        path = next(filter(os.path.exists, tried), "")
        if path and _may_be_an_input(os.path.abspath(path), folders):
            found.append(os.path.abspath(path))
        elif tried and not path and absent is not None:
            is_a_path = first or os.path.isdir("/".join(text.split("/")[:2]))
            absent += [os.path.abspath(tried[0])] if is_a_path else []
    return list(dict.fromkeys(found))


def _texts(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(f"{key}.{name}", item)
    elif isinstance(value, list | tuple):
        for item in value[:_MOST_IN_A_LIST]:
            yield from _texts(key, item)
    elif isinstance(value, str | os.PathLike) and not is_an_output(key):
        text = os.fsdecode(value)
        yield from (one for one in {text, *text.split(",")[:100]} if one and "\0" not in one)


def _may_be_an_input(path: str, folders: Sequence[str]) -> bool:
    """A folder that holds the project, the home folder or an environment is no dataset."""
    real = os.path.realpath(path)
    wide = (*folders, os.path.expanduser("~"), *_SCRATCH, os.environ.get("TMPDIR", "/"))
    if any(f"{os.path.realpath(one)}/".startswith(f"{real.rstrip('/')}/") for one in wide):
        return False
    folder = os.path.dirname(path)
    is_a_tool = folder.endswith("/bin") and (
        real.startswith("/usr/") or any(os.path.exists(f"{folder}/python{n}") for n in ("", 3))
    )
    return not (f"{real}/".startswith(_NEVER_INPUTS) or is_a_tool or is_an_environment(path))


def in_command(words: Sequence[str], folder: str, root: str) -> Iterator[tuple[str, str]]:
    """Yield each word with the flag before it, and the same for the shell scripts that it runs.

    A script's words matter because it may start a program that we cannot see into. The command
    starts in `folder`, and `root` is the project's.
    """
    from dora_like.versions.recording import (
        shell,
        unobserved,  # Most programs are no commands.
    )

    yield from _with_flags(words)
    scripts = shell.ShellScripts(words, folder, root)
    for text in scripts.texts:
        pairs = _with_flags(shell.words_of(_WRITING_COMMAND.sub(r"\1", text)))
        # There, a bare word is most often a command, or a folder to make or to enter.
        yield from (pair for pair in pairs if pair[0] or os.path.splitext(pair[1])[1])
    yield from scripts.files
    text = "\n".join([" ".join(words), *scripts.texts])
    for path in unobserved.entry_modules(shell.words_of(text), text, folder, root):
        yield "module", path


def _with_flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    flag = ""
    for word in words:
        if named := re.fullmatch(r"(?s)[-+]*([\w.-]+)=(.*)", word):
            flag = ""
            yield named[1], named[2]
        elif word.startswith("-") or word == ">":
            flag = "output" if word == ">" else word
        elif flag == "-m":
            path, flag = word.replace(".", "/"), ""
            for name in (f"{path}.py", f"{path}/__main__.py", f"src/{path}.py"):
                yield "module", name
        else:
            yield flag, word
            flag = "" if is_an_output(flag) else flag
