"""Finding the project from the flags, the environment, pyproject.toml or the folders here."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from dora_like import env
from dora_like.errors import XPError, did_you_mean

_SETTINGS = ("main", "grids", "dir")
_HOW_TO_NAME = 'pass -P PACKAGE, or set main = "PACKAGE.train" under [tool.xp] in pyproject.toml'


class NoProject(XPError):
    """No `main` was named, and none is here."""


@dataclass
class Location:
    root: Path
    module: str
    function: str = "main"
    settings: dict[str, str] = field(default_factory=dict)  # From [tool.xp].

    @property
    def dir(self) -> Path | None:
        folder = self.settings.get("dir")
        return self.root / os.path.expanduser(folder) if folder else None


def configured_dir(module: str, here: Path) -> Path | None:
    """The `[tool.xp] dir` that `xp`, typed here, would give the `main` of this module."""
    home, settings = _nearest_settings([here, *here.parents])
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
    folders = [here, *here.parents]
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
    if not all(part.isidentifier() for part in [*module.split("."), function or "main"]):
        raise XPError(f"{target!r} is not the name of a module, such as myproj.train.")
    if home and (target == configured or _root_of(module, folders) in (home, None) or not package):
        if configured and _package_of(configured) != _package_of(module):
            settings.pop("grids", None)  # They drive the other package.
        return Location(home, module, function or "main", settings)
    return Location(_root_of(module, folders) or here, module, function or "main")


def locate_registry(here: Path) -> Location | None:
    """With no project, the folder in which `xp run --script` has left XPs, or is set to."""
    folders = [here, *here.parents]
    home, settings = _nearest_settings(folders)
    home = home or next((each for each in folders if os.path.isdir(each / "outputs/xps")), None)
    return Location(home, "", settings={"dir": "outputs", **settings}) if home else None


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
    for folder in folders:
        is_top = os.path.exists(folder / ".git") or os.path.exists(folder / "pyproject.toml")
        if os.path.exists(folder / "__init__.py") and not is_top and len(folders) > 1:
            continue  # Its subpackages cannot be imported from here.
        # Above the working directory, a plain folder is more likely a neighbouring project.
        packages = _packages_with(folder, main_module, plain_too=folder == folders[0] or is_top)
        if len(packages) == 1:
            return f"{packages[0]}.{main_module}"
        if packages:
            raise XPError(
                f"several packages in {folder} could be the project: {', '.join(packages)}. "
                f"To choose, {_HOW_TO_NAME}."
            )
        if os.path.exists(folder / ".git"):
            break
    raise NoProject(
        f"no project found: no package in {folders[0]} or above has a {main_module}.py.\n"
        f"Go to your project, or {_HOW_TO_NAME}. `xp init DIR` makes a new one."
    )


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


def _nearest_settings(folders: list[Path]) -> tuple[Path | None, dict[str, str]]:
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


def _read_settings(path: Path) -> dict[str, str] | None:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "xp" not in text:
            return None
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        tool = tomllib.loads(text).get("tool")
    except (OSError, ValueError) as error:
        raise XPError(f"cannot read {path}: {error}.") from None
    settings = tool.get("xp") if isinstance(tool, dict) else None
    if not isinstance(settings, dict):
        return None
    for key, value in settings.items():
        if key not in _SETTINGS:
            advice = did_you_mean(key, _SETTINGS) or f" It takes {', '.join(_SETTINGS)}."
            raise XPError(f"[tool.xp] in {path} has no setting {key!r}.{advice}")
        if not isinstance(value, str) or not value:
            raise XPError(f"[tool.xp] {key} in {path} must be a string that is not empty.")
    return settings
