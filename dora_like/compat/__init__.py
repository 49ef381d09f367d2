"""Dora's names, mapped to ours. After `import dora_like.compat`, `import dora` gives them."""

import sys

from dora_like.errors import XPError
from dora_like.process.import_path import SHIM, expose_dora

if "dora" in sys.modules and not str(getattr(sys.modules["dora"], "__file__", "")).startswith(SHIM):
    raise XPError(
        "Dora itself has been imported already. Put `import dora_like.compat` before every import "
        "of `dora` and of your project. In a notebook, restart the kernel."
    )
expose_dora()
