"""Where a program is, by the flags, the environment, pyproject.toml or the folders here."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dora_like import env
from dora_like.conf import DoraConfig
from dora_like.errors import XPError, did_you_mean
from dora_like.hooks import sent_code
from dora_like.identity.signature import module_name

_SETTINGS = ("main", "grids", "dir")
_HOW_TO_NAME = 'pass -P PACKAGE, or set main = "PACKAGE.train" under [tool.xp] in pyproject.toml'


class NoProject(XPError):
    """No `main` was named, and none is here."""


@dataclass
class Location:
    root: Path
    module: str
    function: str = "main"
    settings: dict[str, Any] = field(default_factory=dict)  # From [tool.xp].

    @property
    def dir(self) -> Path | None:
        folder = self.settings.get("dir")
        return self.root / os.path.expanduser(folder) if folder else None


def configured_dir(module: str, here: Path) -> Path | None:
    """The `[tool.xp] dir` that `xp`, typed here, would give the `main` of this module."""
    home, settings = _nearest_settings(_upwards(here))
    if home is None:
        return None
    configured = settings.get("main", "").partition(":")[0]
    package = _package_of(module)
    # Not for a `main` that a test or a one-off script defines, with a `dir` of its own.
    is_project = module.endswith(".train") or (package and package == _package_of(configured))
    if module == configured or (is_project and _root_of(module, [home])):
        return Location(home, module, settings=settings).dir
    return None


def locate(package: str, main_module: str, here: Path) -> Location:
    package = (package or env.PACKAGE.get()).rstrip("/")  # The shell completes it as a folder.
    main_module = main_module or env.MAIN_MODULE.get()
    folders = _upwards(here)
    home, settings = _nearest_settings(folders)
    configured = settings.get("main", "")
    if package:
        is_whole = main_module.startswith(f"{package}.")
        target = main_module if is_whole else f"{package}.{main_module or 'train'}"
        if not main_module and _package_of(configured) == package:
            target = configured
    elif "." in main_module and _root_of(main_module, folders):
        target = main_module
    elif configured:
        target = (
            f"{_package_of(configured)}.{main_module}".lstrip(".") if main_module else configured
        )
    else:
        target = _search([home] if home else folders, main_module or "train")
    module, _, function = target.partition(":")
    if key := min(settings.keys() - {*_SETTINGS}, default=None):
        raise XPError(f"[tool.xp] {key} is for a project with no `main`. Give it to {module}'s.")
    if not all(part.isidentifier() for part in [*module.split("."), function or "main"]):
        raise XPError(f"{target!r} is not the name of a module, such as myproj.train.")
    if home and (target == configured or _root_of(module, folders) in (home, None) or not package):
        if configured and _package_of(configured) != _package_of(module):
            settings.pop("grids", None)  # They drive the other package.
        return Location(home, module, function or "main", settings)
    return Location(_root_of(module, folders) or here, module, function or "main")


def locate_commands(here: Path) -> Location | None:
    """With no `main`: the folder that has the settings, the grids, or the XPs of commands."""
    folders = _upwards(here)
    home, settings = _nearest_settings(folders)
    for folder in () if home else folders:
        if os.path.isdir(folder / "outputs/xps") or any(folder.glob("grids/*.py")):
            home = folder
        if home or os.path.exists(folder / ".git"):
            break
    return Location(home, "", settings={"dir": "outputs", **settings}) if home else None


def settings_home(here: Path) -> Path | None:
    """Return the folder of the nearest pyproject.toml that has our settings."""
    return _nearest_settings(_upwards(here))[0]


def root_of_loaded(module: str, here: Path) -> Path:
    """Return the project's root, for a program that `xp` did not start."""
    path = getattr(sys.modules.get(module), "__file__", None)
    if not path or "-packages/" in path:
        return settings_home(here) or here
    name, folders = module_name(module), _upwards(Path(path).absolute().parent)
    return _nearest_settings(folders)[0] or _root_of(name, folders) or here


def _upwards(here: Path) -> list[Path]:
    """Above a sent tree lies the remote's `dir`, which may hold an old copy of the project."""
    top = sent.top if (sent := sent_code(here)) else "/"
    return [folder for folder in (here, *here.parents) if folder.is_relative_to(top)]


def _package_of(target: str) -> str:
    return target.partition(":")[0].rpartition(".")[0]


def _root_of(target: str, folders: list[Path]) -> Path | None:
    """The nearest folder that holds this module."""
    path = target.partition(":")[0].replace(".", "/")
    for folder in folders:
        for base in (folder, folder / "src"):
            if os.path.isfile(f"{base}/{path}.py") or os.path.isfile(f"{base}/{path}/__init__.py"):
                return base.parent if base.name == "src" else base
    return None


def _search(folders: list[Path], main_module: str) -> str:
    """The module of that name in the one package that has it, here or in a folder above."""
    plain: list[str] = []
    for folder in folders:
        is_top = os.path.exists(folder / ".git") or os.path.exists(folder / "pyproject.toml")
        is_top |= (sent := sent_code(folder)) is not None and sent.top == str(folder)
        if os.path.exists(folder / "__init__.py") and not is_top and len(folders) > 1:
            continue  # Its subpackages cannot be imported from here.
        # Above the working directory, a plain folder is more likely a neighbouring project.
        packages = _packages_with(folder, main_module, plain_too=folder == folders[0] or is_top)
        plain += [
            f"{name}.{main_module}" for name in packages if _is_plain(folder, name, main_module)
        ]
        packages = [name for name in packages if f"{name}.{main_module}" not in plain]
        if len(packages) == 1:
            return f"{packages[0]}.{main_module}"
        if packages:
            raise XPError(
                f"several packages in {folder} could be the project: {', '.join(packages)}. "
                f"To choose, {_HOW_TO_NAME}."
            )
        if os.path.exists(folder / ".git"):
            break
    if plain:
        raise NoProject(
            f"{plain[0]} has no `main` that is decorated with argparse_main, hydra_main or "
            "typed_main.\nTo run it as it is, use `xp launch -- COMMAND` or `launcher.program`."
        )
    raise NoProject(
        f"no project found: no package in {folders[0]} or above has a {main_module}.py.\n"
        f"Go to your project, or {_HOW_TO_NAME}. `xp init DIR` makes a new one."
    )


def _is_plain(folder: Path, package: str, main_module: str) -> bool:
    """Whether its text shows that it is a script that knows nothing of us, so needs no import."""
    file = f"{package}/{main_module.partition(':')[0].replace('.', '/')}.py"
    path = folder / file if os.path.isfile(folder / file) else folder / "src" / file
    with suppress(OSError):
        text = re.sub(rb"(?s)@hydra\.main\(.*?\)\s*\n", b"", path.read_bytes())
        is_decorated = re.search(rb"(?m)^@(?:.|\n[ )])*\ndef main\b|^main *=", text)
        is_undecorated = re.search(rb"(?m)^def main\b", text) and not is_decorated
        has_none = not re.search(rb"\bmain\b|import \*", text)
        return b"dora" not in text and bool(is_undecorated or has_none) and ":" not in main_module
    return False


def _packages_with(folder: Path, main_module: str, plain_too: bool = False) -> list[str]:
    file = main_module.partition(":")[0].replace(".", "/") + ".py"
    for base in (folder, folder / "src"):
        try:
            names = sorted(name for name in os.listdir(base) if name.isidentifier())
        except OSError:
            continue
        names = [name for name in names if os.path.isfile(f"{base}/{name}/{file}")]
        regular = [name for name in names if os.path.isfile(f"{base}/{name}/__init__.py")]
        if regular or (names and plain_too):
            return regular or names
    return []


def _nearest_settings(folders: list[Path]) -> tuple[Path | None, dict[str, Any]]:
    for folder in folders:
        path = folder / "pyproject.toml"
        if not os.path.isfile(path):
            continue
        settings = _read_settings(path)
        if settings is not None:
            return folder, settings
        if _packages_with(folder, "train"):
            break  # A project of its own, inside another's folder.
    return None, {}


def read_toml(path: Path, if_it_has: str = "") -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if if_it_has not in text:
            return {}
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        return tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise XPError(f"cannot read {path}: {error}.") from None


def _read_settings(path: Path) -> dict[str, Any] | None:
    tool = read_toml(path, if_it_has="xp").get("tool")
    settings = tool.get("xp") if isinstance(tool, dict) else None
    if not isinstance(settings, dict):
        return None
    settings.pop("remotes", None)
    for key, value in settings.items():
        if key in vars(DoraConfig()) and key not in _SETTINGS:
            continue
        if key not in _SETTINGS:
            nearest = did_you_mean(key, [*_SETTINGS, "git_save", "remotes"])
            advice = nearest or f" It takes {', '.join(_SETTINGS)}."
            raise XPError(f"[tool.xp] in {path} has no setting {key!r}.{advice}")
        if not isinstance(value, str) or not value:
            raise XPError(f"[tool.xp] {key} in {path} must be a string that is not empty.")
    return settings
