"""Pickles of the first release name this module."""

from dora_like.identity.recorded import RunnableXP as RunnableXP
