"""Choosing a job's shape. What `sinfo` and the limits say is advice: a site may hide its nodes,
or route a job to a partition of its own choice, and then `sbatch --test-only` decides."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from dora_like.backends.protocol import (
    DoesNotFit,
    NotInstalled,
    QueueFull,
    Shape,
    Unclear,
    patiently,
)
from dora_like.backends.slurm import commands, fit
from dora_like.backends.slurm.limits import Limits
from dora_like.conf import Default, SlurmConfig

Trial = Callable[[Shape], str]  # Gives the partition that the job would get, or raises Refused.
_LEAST = {"cpus_per_gpu": 1, "mem_per_gpu": 1, "time": 10}


class Sizer:
    def __init__(self, at: commands.Address, settings: Mapping[str, str]) -> None:
        self._at, self.limits = at, Limits(at, settings)

    @cached_property
    def nodes(self) -> list[fit.Nodes]:
        """Empty if the site hides them."""
        sinfo = ("sinfo", "--noheader", "--all", "--exact", f"--format={fit.SINFO_FORMAT}")
        try:
            output = patiently(lambda: commands.repeatable(*sinfo, at=self._at))
        except (commands.Refused, NotInstalled):
            return []
        return fit.read_nodes(output)

    def shape(self, slurm: SlurmConfig, trial: Trial) -> Shape:
        slurm = fit.as_sent(slurm, os.environ)
        try:
            expected = self._fit(slurm)
        except DoesNotFit as misfit:
            return self._ask(slurm, trial, misfit)
        if not slurm.partition:
            with suppress(commands.Refused, QueueFull, Unclear, DoesNotFit):
                return self._fit(replace(slurm, partition=trial(expected) or None))
        return expected

    def _fit(self, slurm: SlurmConfig) -> Shape:
        return fit.fit(slurm, self.nodes, self.limits.on(slurm))

    def _ask(self, slurm: SlurmConfig, trial: Trial, misfit: DoesNotFit) -> Shape:
        """For a job that we see no place for."""
        expected = fit.partitions_of(slurm, self.nodes)
        # A partition in the cloud shows no node until one is started.
        counts = [nodes.count for nodes in self.nodes if nodes.partition in expected]
        is_hidden = not self.nodes or (bool(counts) and not any(counts))
        refusals: list[str] = []
        try:
            for count in fit.node_counts(slurm):
                partition = self._partition_for(slurm, count, trial, refusals)
                # A trial passes over time limits, and the job would pend for ever.
                if partition is not None and (is_hidden or partition not in expected):
                    routed = replace(slurm, partition=partition or slurm.partition)
                    return self._on_routed(routed, count, trial)
        except (QueueFull, Unclear):
            if is_hidden or not slurm.partition:
                return replace(misfit.shape, is_provisional=True)
        if is_hidden:
            return misfit.shape  # The submission will show Slurm's words, if it is refused too.
        raise DoesNotFit("\n".join([str(misfit), *refusals[:1]]), misfit.shape)

    def _partition_for(
        self, slurm: SlurmConfig, count: int, trial: Trial, refusals: list[str]
    ) -> str | None:
        for asked in (slurm, _least(slurm)):
            try:
                return trial(fit.shape_on(asked, count, [], self.limits.on(asked)))
            except commands.Refused as error:
                refusals.append(str(error))
        return None

    def _on_routed(self, slurm: SlurmConfig, count: int, trial: Trial) -> Shape:
        """By the partition's nodes if they show, else by halving each default until it passes."""
        with suppress(DoesNotFit, commands.Refused):
            trial(shape := self._fit(slurm))
            return shape
        limits, passing = self.limits.on(slurm), _least(slurm)
        with suppress(commands.Refused):
            trial(shape := fit.shape_on(slurm, count, [], limits))
            return shape
        for key, least in _LEAST.items():
            value = getattr(slurm, key)
            while isinstance(value, Default) and value > least:
                with suppress(commands.Refused):
                    larger = replace(passing, **{key: value})  # type: ignore[arg-type]
                    trial(fit.shape_on(larger, count, [], limits))
                    passing = larger
                    break
                value = Default(value // 2)
        return fit.shape_on(passing, count, [], limits)


def _least(slurm: SlurmConfig) -> SlurmConfig:
    defaults = [key for key in _LEAST if isinstance(getattr(slurm, key), Default)]
    return replace(slurm, **{key: Default(_LEAST[key]) for key in defaults})  # type: ignore[arg-type]
