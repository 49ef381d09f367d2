"""What a grid file lists its XPs with."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from operator import is_
from typing import Any

from dora_like import hooks
from dora_like.errors import XPError
from dora_like.grid.listing import Binding, GridListing, Handle, located
from dora_like.registry.packs import Pack
from dora_like.runtime.xp import XP

_IMMUTABLE = frozenset({int, float, str, bool, type(None)})
_AN_XP = "what `launcher(...)` returns, or a signature"


def _caller() -> str:
    """The line of the grid file that called the launcher."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename in (__file__, contextlib.__file__):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@contextmanager
def _blaming_the_caller() -> Iterator[None]:
    try:
        yield
    except XPError as error:
        raise located(error, _caller()) from None


def _refusal(problem: str) -> XPError:
    return located(XPError(problem), _caller())


class Launcher:
    """Arguments are keywords, dicts, raw strings, or lists of those. A later one wins.

    Each method gives a new launcher. Its form that ends in `_` changes this one.
    """

    def __init__(self, listing: GridListing) -> None:
        self._listing = listing
        self._template = listing.start

    def __call__(self, /, *args: Any, **kwargs: Any) -> Handle:
        """List one XP."""
        return self._listing.add(self.bind(*args, **kwargs)._template)

    @property
    def _argv(self) -> list[str]:
        """Grids that were written for Dora read this."""
        return list(self._template.argv)

    def bind(self, /, *args: Any, **kwargs: Any) -> "Launcher":
        return self._copy().bind_(*args, **kwargs)

    def bind_(self, /, *args: Any, **kwargs: Any) -> "Launcher":
        values = list(map(_frozen, (*args, kwargs) if kwargs else args))
        return self._set(binding=Binding(self._template.binding, values, _caller()))

    def program(self, program: Any, /, **options: Any) -> "Launcher":
        return self._copy().program_(program, **options)

    def program_(self, program: Any, /, **options: Any) -> "Launcher":
        """Run a command line, or another decorated `main`. A command's `options` are `style`,
        `exclude`, `metrics`, `signal`, `wandb`, `inputs`, `outputs` and `caches`."""
        with _blaming_the_caller():
            found = self._listing.programs.get(program, options)
        return self._set(program=found, binding=self._template.binding.on(found.argv))

    def slurm(self, **values: Any) -> "Launcher":
        return self._copy().slurm_(**values)

    def slurm_(self, **values: Any) -> "Launcher":
        with _blaming_the_caller():
            slurm = self._template.slurm.updated(values)
        return self._set(slurm=slurm, fixed=self._template.fixed.union(values))

    def pack(self, slots: int | None, jobs: int = 1) -> "Launcher":
        return self._copy().pack_(slots, jobs)

    def pack_(self, slots: int | None, jobs: int = 1) -> "Launcher":
        """Run the XPs listed from here on in at most `jobs` jobs, `slots` at a time in each. The
        Slurm settings describe such a job. None ends that."""
        with _blaming_the_caller():
            return self._set(pack=None if slots is None else Pack(slots, jobs))

    def after(self, *parents: "Handle | XP | str") -> "Launcher":
        """XPs listed with the result start once these have completed."""
        ours, (last_ours, last_given, joined) = self._template.parents, self._listing.last_after
        is_as_before = len(last_given) == len(parents) and all(map(is_, last_given, parents))
        if last_ours is ours and is_as_before:  # In a loop, so that the siblings share them.
            return self._copy()._set(parents=joined)
        for parent in parents:
            if not isinstance(parent, Handle | XP | str):
                raise _refusal(f"after() takes {_AN_XP}: not {parent!r}.")
        joined = ours + tuple(one.sig if isinstance(one, XP) else one for one in parents)
        self._listing.last_after = ours, parents, joined
        return self._copy()._set(parents=joined)

    def extend(self, run: "Handle | XP | str") -> "Launcher":
        """XPs listed with the result have the arguments of `run`, and not this launcher's. They
        wait for it, and start from its checkpoints and history."""
        if not isinstance(run, Handle | XP | str):
            raise _refusal(f"extend() takes {_AN_XP}: not {run!r}.")
        if isinstance(run, str):
            self._listing.look_up()
            with _blaming_the_caller():
                run = self._listing.main.get_xp_from_sig(run)
        parent = run.xp if isinstance(run, Handle) else run
        return self.after(parent)._set(
            program=self._listing.programs.of_xp(parent),
            binding=Binding(None, [], _caller(), list(parent.argv)),
            extends=parent.sig,
        )

    def early_stop(
        self,
        metric: str | None,
        mode: str | None = None,
        grace: int = 1,
        factor: int = 3,
        count: str = "auto",
    ) -> "Launcher":
        return self._copy().early_stop_(metric, mode, grace, factor, count)

    def early_stop_(
        self,
        metric: str | None,
        mode: str | None = None,
        grace: int = 1,
        factor: int = 3,
        count: str = "auto",
    ) -> "Launcher":
        """Compare the XPs listed from here on, and stop the worse ones. None ends that."""
        if metric is None:
            return self._set(stop_rule=None)
        with _blaming_the_caller():
            rule = self._call("early_stop", metric, mode, grace, factor, count)
        return self._set(stop_rule=rule)

    def search(
        self,
        space: Mapping[str, Any],
        *,
        metric: str,
        trials: int,
        mode: str | None = None,
        parallel: int | None = None,
        sampler: str = "tpe",
        seed: int = 0,
    ) -> None:
        """Run `trials` XPs, each chosen from the results so far. `parallel` is by default 1, or
        all the slots of a pack."""
        template = self.bind()._template
        _ = template.argv  # A bad bound argument is the fault of its own line.
        try:
            self._call(
                "search", template, space, metric=metric, trials=trials, mode=mode,
                parallel=parallel, sampler=sampler, seed=seed,
            )  # fmt: skip
        except XPError as error:
            raise _refusal(f"search: {error}") from None

    def on_done_(self, command: str) -> "Launcher":
        """Run a shell command once the whole grid has ended. It gets a summary on its input."""
        with _blaming_the_caller():
            self._call("on_done", command)
        return self

    @contextmanager
    def job_array(self) -> Iterator[None]:
        """For grids written for Dora. XPs go out in arrays with or without it."""
        yield

    def _call(self, feature: str, /, *args: Any, **kwargs: Any) -> Any:
        """Have a feature check a call of its method, and keep the result for its `GridPart`."""
        call = hooks.load(feature, "launcher").checked_call(self._listing, *args, **kwargs)
        self._listing.calls.setdefault(feature, []).append(call)
        return call

    def _set(self, **values: Any) -> "Launcher":
        self._template = self._template._replace(**values)
        return self

    def _copy(self) -> "Launcher":
        """Quicker than `copy.copy`, and every XP of a grid pays for one."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def _frozen(value: Any) -> Any:
    """The grid file may change a list or a dict after it has passed it."""
    if type(value) is dict:
        return {key: v if type(v) in _IMMUTABLE else _frozen(v) for key, v in value.items()}
    return deepcopy(value) if isinstance(value, list | tuple | set | Mapping) else value
