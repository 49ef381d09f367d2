"""Running a grid: for `xp grid`, scripts and notebooks."""

import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dora_like import console
from dora_like.conf import SlurmConfig, SubmitRules
from dora_like.console import plural
from dora_like.entry import notes
from dora_like.entry.main import DecoratedMain
from dora_like.errors import XPError
from dora_like.grid import acting, patterns
from dora_like.grid.explorer import Explorer
from dora_like.grid.launcher import Launcher, Listing
from dora_like.grid.monitor import Screen, follow
from dora_like.grid.submission import Submission
from dora_like.grid.view import View
from dora_like.registry import grids, records, rungs
from dora_like.registry.names import name_of
from dora_like.registry.store import NoSuchXP, Registry
from dora_like.report.rows import print_json, row_json
from dora_like.shepherd.plan import parents_first
from dora_like.shepherd.sheep import Sheep


@dataclass
class RunGridArgs:
    """The flags of `xp grid`. `silent` prints nothing, and `jupyter` redraws a notebook's cell."""

    patterns: list[str] = field(default_factory=list)
    monitor: bool = True
    interval: float | None = None
    trim: int | None = None
    trim_last: bool = False
    silent: bool = False
    dry_run: bool = False
    cancel: bool = False
    clear: bool = False
    init: bool = False
    jupyter: bool = False
    folder: int | None = None
    log: int | None = None
    tail: int | None = None
    rank: int | None = None
    verbose: bool = False
    json: bool = False
    sort: str | None = None
    reverse: bool = False
    best: bool = False
    backend: str | None = None
    on_drift: str | None = None
    git_save: bool = True
    max_gpu_hours: float | None = None
    yes: bool = False


def run_grid(
    main: DecoratedMain,
    explorer: Callable[[Launcher], Any],
    grid_name: str,
    rules: SubmitRules | None = None,
    slurm: SlurmConfig | None = None,
    args: RunGridArgs | None = None,
) -> list[Sheep]:
    """Do what `xp grid` does, and return the Sheep that the patterns select."""
    from dora_like.worker.pythonpath import expose_dora

    expose_dora()
    args = args or RunGridArgs()
    with console.silenced(args.silent):
        return run(main, explorer, grid_name, rules or SubmitRules(), slurm, args, _root_of(main))


def _root_of(main: DecoratedMain) -> Path:
    """The folder from which a job can import `main`."""
    path = getattr(sys.modules.get(main.main.__module__), "__file__", None)
    root = Path(path).absolute().parents[main.target.count(".")] if path else Path.cwd()
    return Path.cwd() if root.name.endswith("-packages") else root


def run(
    main: DecoratedMain,
    explorer: Callable[[Launcher], Any],
    name: str,
    rules: SubmitRules,
    slurm: SlurmConfig | None,
    args: RunGridArgs,
    root: Path,
    grid_folders: tuple[Path, ...] = (),
    typed: dict[str, Any] | None = None,
) -> list[Sheep]:
    """`typed` holds the Slurm values that came from the command line."""
    explorer = explorer if isinstance(explorer, Explorer) else Explorer(explorer)
    submission = _read(main, explorer, grids.check_name(name), slurm, args, root)
    submission.grid_folders = grid_folders
    for key, value in (typed or {}).items():
        if any(getattr(one.slurm, key) != value for one in submission.wanted):
            console.warn(f"the grid file sets {key}, and that beats --{key} {value}.")
    stop_rules = {one.xp.sig: one.stop_rule for one in submission.wanted if one.stop_rule}
    view = View(explorer, stop_rules, args.trim, args.trim_last, args.sort, args.reverse, args.best)
    for index in (args.trim, args.folder, args.log, args.tail):
        if index is not None:
            patterns.checked_index(index, len(submission.wanted))
    if (args.folder, args.log, args.tail) != (None, None, None):
        _open(submission, args)
        return submission.flock
    _warn_if_nothing_stops(submission)
    if args.dry_run:
        _preview(submission, rules, view, args)
    else:
        _apply(submission, rules, view, args)
    return submission.flock


def _read(
    main: DecoratedMain,
    explorer: Explorer,
    name: str,
    slurm: SlurmConfig | None,
    args: RunGridArgs,
    root: Path,
) -> Submission:
    """Run the grid's function. If it raises, nothing has been written or cancelled."""
    before = grids.read_grid(main.registry, name)
    lookup = main.lookup(args.on_drift, before.found)
    listing = Listing(main, lookup, (slurm or main.get_slurm_config()).checked())
    explorer(Launcher(listing))
    listing.look_up()
    if args.clear or not args.cancel:  # Drift must not keep anyone from stopping jobs.
        lookup.check()
    listed, registry = list(listing.wanted.values()), main.registry
    for one in listed:
        if one.parents:
            one.parents = tuple(sorted({_parent(registry, listing, sig) for sig in one.parents}))
    parents_first(listed)
    wanted = listed
    needed = {sig for one in listed for sig in (one.xp.sig, *one.parents)}
    dropped = [sig for sig in dict.fromkeys([*before.sigs, *before.dropped]) if sig not in needed]
    if dropped and not before.found and (fresh := listing.wanted.keys() - before.sigs):
        console.warn(
            f"{name} no longer lists {notes.some(dropped)}, and now lists "
            f"{notes.some(sorted(fresh))}. If Dora ran it last and you have changed nothing, Dora "
            "misread a launcher's value: docs/moving-from-dora.md says how to keep its XPs."
        )
    if args.patterns:
        rows = patterns.select([name_of(one.xp.delta) for one in listed], args.patterns)
        wanted = [listed[row] for row in rows]
        dropped = [sig for sig in dropped if _matches(registry, sig, args.patterns)]
        if not wanted:
            console.warn(f"no XP of {name} matches {' '.join(args.patterns)}.")
    brackets = [bracket for bracket in listing.brackets if bracket.sigs]
    return Submission(
        main, lookup, root, listed, wanted, name, args.backend or "", args.git_save,
        brackets=brackets, before=before, dropped=dropped,
    )  # fmt: skip


def _parent(registry: Registry, listing: Listing, sig: str) -> str:
    try:
        return sig if sig in listing.wanted else registry.find(sig)
    except NoSuchXP as error:
        raise XPError(f"after({sig!r}) names a parent that nothing will run: {error}") from None


def _matches(registry: Registry, sig: str, wanted: list[str]) -> bool:
    try:
        name = name_of(records.read_xp(registry, sig).delta)
    except XPError:
        return False
    return patterns.matches(name, wanted) and not any(map(str.isdecimal, wanted))


def _warn_if_nothing_stops(submission: Submission) -> None:
    if any(len(bracket.sigs) == 1 for bracket in submission.brackets):
        console.warn(
            "an early-stopping rule covers only one XP, so stops nothing. Each call starts a new\n"
            "comparison: make it once, outside the loop."
        )
    ruled = {sig for bracket in submission.brackets for sig in bracket.sigs}
    for name in grids.names(submission.registry) if ruled else ():
        if name != submission.name and (
            shared := ruled & {*grids.linked(submission.registry, name)}
        ):
            for bracket in rungs.read_brackets(submission.registry, name):
                shared -= set(bracket.sigs)
            if shared:
                count = plural(len(shared), "XP")
                console.warn(f"{count} will not stop early: the grid {name} has no rule for them.")


def _show(submission: Submission, view: View, args: RunGridArgs) -> None:
    if args.json:
        print_json(view.json(submission.flock))
    elif not args.silent:
        print(view.text(submission.flock))


def _open(submission: Submission, args: RunGridArgs) -> None:
    from dora_like.report import logs

    submission.observe(with_dropped=False)
    if args.folder is not None:
        print(os.fspath(submission.flock[args.folder].xp.folder))
    elif args.log is not None:
        logs.show(submission.flock[args.log], args.rank)
    elif args.tail is not None:
        logs.tail(submission.flock[args.tail], args.rank)


def _preview(submission: Submission, rules: SubmitRules, view: View, args: RunGridArgs) -> None:
    from dora_like.grid.preview import Preview

    preview = Preview(submission, acting.planned(submission, rules, args.cancel, args.clear))
    text, scripts = preview.text(), preview.scripts() if args.verbose else ""
    submission.lookup.commit()  # So that every signature that is printed works with --sig.
    if args.init:
        with submission.registry.lock():
            grids.link(submission.registry, submission.name, (o.xp.sig for o in submission.listed))
    if args.json:
        console.say(scripts) if scripts else None
        by_sig = {action.sheep.xp.sig: action for action in preview.actions}
        rows = view.json(submission.flock)
        rows += [row_json(action.sheep) for action in preview.actions if not action.wanted]
        print_json([{**row, **preview.fields(by_sig[row["sig"]])} for row in rows])
    elif not args.silent:
        started = any(sheep.job or sheep.attempts for sheep in submission.flock)
        table = view.text(submission.flock) if started else ""
        print("\n".join(filter(None, [table, scripts, text])))


def _apply(submission: Submission, rules: SubmitRules, view: View, args: RunGridArgs) -> None:
    try:
        acting.carry_out(submission, rules, args.cancel, args.clear, args.max_gpu_hours, args.yes)
    except XPError:
        if submission.observed and any(sheep.job for sheep in submission.flock):
            submission.observe(with_dropped=False)
            _show(submission, view, args)
        raise
    if args.cancel or not args.monitor:
        _show(submission, view, args)
        return
    quiet = args.json or args.silent
    try:
        follow(submission, None if quiet else Screen(view, args.jupyter), args.interval)
    except KeyboardInterrupt:
        command = shlex.join(["xp", "grid", submission.name, *args.patterns])
        console.say(
            f"\nThe jobs go on. `{command}` follows them again, and `{command} --cancel` ends them."
        )
        raise
    if quiet:
        _show(submission, view, args)
