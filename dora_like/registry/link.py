"""Pickles of the first release name this module."""

from dora_like.runtime.link import Link as Link
