"""A search's recorded trials, under a program whose keys may have been renamed or removed since."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from dora_like.errors import XPError
from dora_like.grid.binding import Binding
from dora_like.grid.listing import SearchCall, Template
from dora_like.search.records import Search, Trial
from dora_like.search.trials import argv_of


def template_of(call: SearchCall, search: Search, trial: Trial) -> Template | None:
    """None if the trial is of an earlier search, and the program now refuses it."""
    main, lookup = call.template.program.main, call.template.program.lookup

    def with_argv(argv: list[str]) -> Template:
        return call.template._replace(binding=Binding(None, [], call.template.binding.line, argv))

    if search.name == call.search.name:
        return with_argv(argv_of(main, search.argv, trial.point))
    declared = lookup.declared
    renamed = main.schema.renamed(search.argv, {k: declared.new_name(k) for k in declared.renamed})
    for bound, point in (search.argv, trial.point), (renamed, declared.translated(trial.point)):
        with suppress(XPError):
            lookup.describe(argv := argv_of(main, bound, point), search.extends)
            return with_argv(argv)
    return None


def renamed_into(call: SearchCall, earlier: Iterable[Search]) -> Search | None:
    """The search that this call was before keys were renamed or excluded, in today's names."""
    main, new = call.template.program.main, call.search
    declared = call.template.program.lookup.declared

    def translated(trials: list[Trial]) -> list[Trial]:
        return [replace(trial, point=declared.translated(trial.point)) for trial in trials]

    for old in earlier:
        asked = declared.translated(old.space), old.metric, old.mode
        if old.is_listed and old.trials and asked == (new.space, new.metric, new.mode):
            trials = translated(old.trials)
            with suppress(XPError):
                first = main.lookup().find(argv_of(main, new.argv, trials[0].point), new.extends)
                if first.sig == trials[0].sig:
                    return replace(old, trials=trials, known=translated(old.known), token="")
    return None
