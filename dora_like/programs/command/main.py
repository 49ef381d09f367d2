"""The `main` that a job imports to run a command line. Only tickets and pickles name it."""

from dora_like.conf import DoraConfig
from dora_like.programs.command.schema import main_for

main = main_for(DoraConfig(), None)
