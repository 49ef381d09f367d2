"""What a command's words lead to, through its shell scripts and the scripts that those name.

Nothing shows which files a shell opens, so this reads the scripts. A word with a variable in it
stands for every file of the project that it could name.
"""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property

from dora_like.versions.snapshots import git
from dora_like.versions.startup.places import is_an_environment

_SHELL_ENDINGS = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")
_SHELLS = ("bash", "sh", "zsh", "dash", "ksh")
_READERS = ("source", ".", *_SHELLS)  # The word after one of these is a shell script.
_SHEBANG = re.compile(rf"#!.*\b({'|'.join(_SHELLS)})\b")
_UNKNOWN = "\0"  # It stands for the value of a variable, or for the output of a command.
_EXPANSION = re.compile(r"\$\([^()]*\)|\$\{[^{}]*\}|`[^`]*`|\$(?:\w+|[@*])")
_WORD = re.compile(r"""[^\s"';|&()<>\\]+|>""")
_LARGEST_SCRIPT = 1 << 16
_MOST_SCRIPTS = 200
_MOST_NAMES = 20_000
_MOST_MATCHES = 100  # A word that matches more files names a dataset, or nothing in particular.


class ShellScripts:
    """`folder` is where the command starts, and `root` is the project's."""

    def __init__(self, words: Sequence[str], folder: str, root: str) -> None:
        self._words, self._folder, self._root = words, os.path.normpath(folder), root
        self.paths: set[str] = set()
        self.texts: list[str] = []  # Of each script, without its comments.
        self.files: list[tuple[str, str]] = []  # What they name, each with the flag before it.
        self._waiting: deque[tuple[str, str]] = deque()
        for before, word in zip(["", *words], words, strict=False):
            if re.fullmatch(r"-\w*c", before) and {*map(os.path.basename, words)} & {*_SHELLS}:
                self._waiting.append((word, folder))
            else:
                self._follow(os.path.join(folder, word.rpartition("=")[2]), before)
        while self._waiting:
            self._scan(*self._waiting.popleft())

    def _follow(self, path: str, before: str) -> None:
        """Read this file in its turn, if it is a shell script."""
        path = os.path.normpath(path)
        is_shell = path.endswith(_SHELL_ENDINGS) or os.path.basename(before) in _READERS
        if not is_shell and os.path.splitext(path)[1]:
            return
        if path in self.paths or len(self.paths) >= _MOST_SCRIPTS or not os.path.isfile(path):
            return
        if is_an_environment(os.path.dirname(os.path.dirname(path))):
            return
        with suppress(OSError), open(path, errors="replace") as file:
            text = file.read(_LARGEST_SCRIPT)
            if is_shell or _SHEBANG.match(text):
                self.paths.add(path)
                self.files.append(("script", path))
                self._waiting.append((re.sub(r"(?m)(^|\s)#.*", "", text), os.path.dirname(path)))

    def _scan(self, text: str, here: str) -> None:
        self.texts.append(text)
        words = _expanded_words(text)
        for before, word in zip(["", *words], words, strict=False):
            if named := re.fullmatch(r"[-+]*([\w.-]+)=(.*)", word):
                before, word = named.groups()
            is_shell = before in _READERS or word.endswith(_SHELL_ENDINGS)
            # Any other bare word is most often a command, or a folder to make or to enter.
            if before != ">" and (is_shell or "/" in word or os.path.splitext(word)[1]):
                for path in self._files_for(word, here, is_shell, text):
                    self.files.append((before if named or before[:1] == "-" else "", path))
                    self._follow(path, before)

    def _files_for(self, word: str, here: str, is_shell: bool, text: str) -> list[str]:
        # What comes before the last `..`, or is only a variable, may be any folder.
        ending = re.sub(rf"^(.*(^|/)\.\./)?(({_UNKNOWN}+|\.)/)*", "", word)
        if word.startswith(("/", "~")):
            return [word] if word.startswith(f"{self._root}/") and os.path.isfile(word) else []
        is_open = bool(re.search(f"[*?{_UNKNOWN}]", ending))
        near = [f"{one}/{ending}" for one in dict.fromkeys([self._folder, here, self._root])]
        near = [] if is_open else list(filter(os.path.isfile, near))
        # An observed Python tells which of several `train.py` it has run.
        may_be_anywhere = _UNKNOWN in word or re.search(r"\b(cd|pushd)\s", text) or is_open
        if not may_be_anywhere or (near and word.endswith(".py")):
            return near
        literal = re.sub(f"[*?{_UNKNOWN}/]", "", re.sub(r"\.\w+$", "", ending))
        if not (literal or (is_shell and ending.endswith(_SHELL_ENDINGS))):
            return []
        pattern = "*/" + ending.replace("[", "[[]").replace(_UNKNOWN, "*")
        found = [name for name in self._project_files if fnmatchcase(f"/{name}", pattern)]
        if _UNKNOWN in ending:
            found = self._chosen(found, ending, text)
        found = found if is_shell or len(found) <= _MOST_MATCHES else []
        return [*near, *(f"{self._root}/{name}" for name in found)]

    def _chosen(self, names: list[str], ending: str, text: str) -> list[str]:
        """With `configs/$1.sh` and the argument `small`, the other configs are not used."""
        pattern = re.compile("(?:^|/)" + "(.*)".join(map(re.escape, ending.split(_UNKNOWN))) + "$")
        given = {word.rpartition("=")[2] for word in self._words}
        values = {name: {*found.groups()} for name in names if (found := pattern.search(name))}
        if not any(some <= given for some in values.values()):
            return names
        given |= {*re.findall(r"[\w.]+", text), *re.findall(r"\w[\w.-]*", text)}
        return [name for name, some in values.items() if some <= given]

    @cached_property
    def _project_files(self) -> list[str]:
        """Git lists nothing in a snapshot, which holds only the project's files anyway."""
        flags = ("--cached", "--others", "--exclude-standard")
        return git.ls_files(self._root, *flags, ask=git.run_lightly) or list(_walk(self._root))


def words_of(script: str) -> list[str]:
    return _WORD.findall(script)


def _expanded_words(script: str) -> list[str]:
    """Return its words with a mark for each expansion, and then the words inside those."""
    inner: list[str] = []

    def mark(found: re.Match[str]) -> str:
        inner.append(re.sub(r"^\$\{\w+:?[-=]|^\$[({]|^\$.*|[)}]$|`", " ", found[0]))
        return _UNKNOWN

    count = 1
    while count:
        script, count = _EXPANSION.subn(mark, script)
    words = words_of(re.sub("[\"']", "", script))
    return [*words, *(word for one in inner if one.strip() for word in _expanded_words(one))]


def _walk(root: str) -> Iterator[str]:
    count = 0
    for parent, folders, names in os.walk(root):
        is_a_registry = "xps" in folders and parent != root
        if count > _MOST_NAMES or is_a_registry or is_an_environment(parent):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name not in (".git", "__pycache__"))
        count += len(names) + 1
        yield from (os.path.relpath(f"{parent}/{name}", root) for name in sorted(names))
