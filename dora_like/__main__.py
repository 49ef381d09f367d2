"""`python -m dora_like` is `xp`."""

import sys

from dora_like.cli import main

if __name__ == "__main__":
    sys.exit(main())
