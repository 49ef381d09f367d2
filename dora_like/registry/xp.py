"""Pickles of the first release name this module."""

from dora_like.runtime.xp import XP as XP
