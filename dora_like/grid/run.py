"""Running a grid: for `xp grid`, scripts and notebooks."""

import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from dora_like import console, env
from dora_like.conf import SlurmConfig, SubmitRules
from dora_like.errors import UsageError, XPError
from dora_like.grid import patterns, reading
from dora_like.grid.explorer import Explorer
from dora_like.grid.flags import RunGridArgs, opens_a_row
from dora_like.grid.launcher import Launcher
from dora_like.grid.monitor import Screen, follow
from dora_like.grid.request import Request
from dora_like.grid.submission import Submission
from dora_like.grid.view import View
from dora_like.on_done import command as on_done
from dora_like.process.import_path import expose_dora
from dora_like.programs.main import DecoratedMain
from dora_like.registry import grids
from dora_like.report import features
from dora_like.report.rows import print_json, row_json
from dora_like.shepherd.sheep import Sheep


def run_grid(
    main: DecoratedMain,
    explorer: Callable[[Launcher], Any],
    grid_name: str,
    rules: SubmitRules | None = None,
    slurm: SlurmConfig | None = None,
    args: RunGridArgs | None = None,
) -> list[Sheep]:
    """Do what `xp grid` does, and return the Sheep that the patterns select."""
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
    submission = reading.read(main, explorer, grids.check_name(name), rules, slurm, args, root)
    submission.grid_folders = grid_folders
    if not (args.cancel or opens_a_row(args)):
        _check_typed(submission, typed or {})
    view = _view_of(submission, explorer, args)
    for index in (args.trim, args.folder, args.log, args.tail):
        if index is not None:
            patterns.checked_index(index, len(submission.wanted))
    if opens_a_row(args):
        _open(submission, args)
        return submission.flock
    request = Request(submission, rules, args)
    if request.only_submits:
        submission.warn_of_changed_scripts()
    if args.dry_run:
        _preview(request, view, args)
    else:
        for node, why in submission.registry.avoided_nodes().items():
            console.warn(f"jobs avoid {node}, where XPs have failed ({why}). See `xp doctor`.")
        _apply(request, view, args)
        _tell_if_done(submission)
    return submission.flock


def _check_typed(submission: Submission, typed: dict[str, Any]) -> None:
    """Refuse a flag that the grid file overrules for every XP."""
    for key, value in typed.items():
        beaten = sum(getattr(one.slurm, key) != value for one in submission.wanted)
        if not beaten or value == env.SITE.get().get(key):
            continue
        if beaten == len(submission.wanted):
            raise UsageError(
                f"the grid file sets {key} for every XP, so --{key} {value} would have no effect. "
                "Change it there, or leave out the flag."
            )
        console.say(f"The grid file sets {key} for {console.plural(beaten, 'XP')}, which keep it.")


def _view_of(submission: Submission, explorer: Explorer, args: RunGridArgs) -> View:
    stop_rules = {one.xp.sig: one.stop_rule for one in submission.wanted if one.stop_rule}
    search_lines = partial(features.search_lines, submission.registry, submission.name)
    modes = submission.record.searches.modes() if submission.record else []
    return View(
        explorer, stop_rules, args.trim, args.trim_last, args.sort, args.reverse, args.best,
        submission.names, submission.lookup.created, search_lines, modes,
    )  # fmt: skip


def _tell_if_done(submission: Submission) -> None:
    if not any(sheep.may_change for sheep in submission.flock):
        on_done.tell_if_done(submission.registry, submission.name)
    has_a_command = submission.record and submission.record.when_done
    if has_a_command and (failure := on_done.failure(submission.registry, submission.name)):
        console.warn(f"the command of on_done_ failed: {console.printable(failure)}")


def _show(submission: Submission, view: View, args: RunGridArgs) -> None:
    if args.json:
        print_json(_json_rows(submission, view))
    elif not args.silent:
        print(view.text(submission.rows))


def _json_rows(submission: Submission, view: View) -> list[dict[str, Any]]:
    dropped = set(submission.going_on)
    return [{**row, "dropped": row["sig"] in dropped} for row in view.json(submission.rows)]


def _open(submission: Submission, args: RunGridArgs) -> None:
    from dora_like.report import logs

    submission.observe(with_dropped=False)
    if args.folder is not None:
        print(os.fspath(submission.flock[args.folder].xp.folder))
    elif args.log is not None:
        logs.show(submission.flock[args.log], args.rank)
    elif args.tail is not None:
        logs.tail(submission.flock[args.tail], args.rank)


def _preview(request: Request, view: View, args: RunGridArgs) -> None:
    from dora_like.grid.preview import Preview

    submission = request.submission
    preview = Preview(submission, request.plan())
    text, scripts = preview.text(), preview.scripts() if args.verbose else ""
    submission.lookup.commit()  # So that every signature that is printed works with --sig.
    if args.init:
        with submission.registry.lock():
            grids.link(submission.registry, submission.name, (o.xp.sig for o in submission.listed))
    if args.json:
        if scripts:
            console.say(scripts)
        by_sig = {action.sheep.xp.sig: action for action in preview.actions}
        rows = view.json(submission.flock)
        rows += [row_json(action.sheep) for action in preview.actions if not action.wanted]
        print_json([{**row, **preview.fields(by_sig[row["sig"]])} for row in rows])
    elif not args.silent:
        started = any(sheep.job or sheep.attempts for sheep in submission.flock)
        table = view.text(submission.flock) if started else ""
        print("\n".join(filter(None, [table, scripts, text])))


def _apply(request: Request, view: View, args: RunGridArgs) -> None:
    submission = request.submission
    try:
        request.carry_out()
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
        filters = [word for text in args.where for word in ("--where", text)]
        command = shlex.join(["xp", "grid", submission.name, *args.patterns, *filters])
        raise KeyboardInterrupt(
            f"The jobs go on. `{command}` follows them again, and `{command} --cancel` ends them."
        ) from None
    if quiet:
        _show(submission, view, args)
