"""`@hydra_main`: the entry point of a program that Hydra configures."""

import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dora_like.errors import XPError, did_you_mean
from dora_like.programs.main import DecoratedMain

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from dora_like.programs.hydra.schema import HydraSchema


class HydraMain(DecoratedMain):
    """A function of one config, decorated with `hydra_main`."""

    schema: "HydraSchema"

    def __init__(
        self,
        main: Callable[..., Any],
        config_name: str | None = None,
        config_path: str | os.PathLike[str] | None = None,
        version_base: str | None = "1.1",
        **unknown: Any,
    ) -> None:
        # Here, so that `import dora` does not import Hydra for an argparse program.
        from dora_like.programs.hydra.compose import App
        from dora_like.programs.hydra.schema import HydraSchema

        if unknown:
            name = next(iter(unknown))
            raise XPError(
                f"hydra_main has no argument {name!r}.{did_you_mean(name, ['version_base'])} "
                "A Hydra project has its settings under `dora:` and `slurm:` in its config."
            )
        # A notebook has no file, and its paths start from the current folder.
        source = getattr(inspect.unwrap(main), "__globals__", {}).get("__file__") or "notebook"
        folder, name = os.path.split(os.path.abspath(source))
        path = None if config_path is None else os.fspath(config_path)
        if path is not None and not path.startswith("pkg://"):
            path = os.path.normpath(os.path.join(os.path.realpath(folder), path))
        self.config_name, self.config_path = config_name, path
        app = App(os.path.splitext(name)[0], config_name, path, version_base)
        super().__init__(main, HydraSchema(app))

    @property
    def _base_cfg(self) -> "DictConfig":
        """The config with no arguments. Projects assign to its `slurm` section."""
        return self.schema.settings.cfg


def hydra_main(
    config_name: str | None = None,
    config_path: str | os.PathLike[str] | None = None,
    **hydra_kwargs: Any,
) -> Callable[[Callable[..., Any]], HydraMain]:
    """Like `hydra.main`, but each run is an XP. `config_path` starts from the function's file."""
    return lambda main: HydraMain(main, config_name, config_path, **hydra_kwargs)
