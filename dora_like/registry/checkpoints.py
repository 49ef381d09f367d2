"""Pickles of the first release name this module."""

from dora_like.runtime.checkpoints import Checkpoints as Checkpoints
