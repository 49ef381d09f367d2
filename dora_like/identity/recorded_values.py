"""Where a program's schema meets its records: an XP gets the values that it was recorded with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol

from dora_like import console, env, hooks
from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.history import link
from dora_like.identity import comparison, messages
from dora_like.identity.comparison import Difference, Request, Setting
from dora_like.identity.outside import Supplier, holds_a_digest
from dora_like.identity.schema import Description, Schema
from dora_like.identity.secrets import SecretDefaults, holds_hidden, names_a_secret
from dora_like.identity.sharing import public_argv
from dora_like.identity.signature import jsonable, signature
from dora_like.identity.sources import Program, Sources, same_code
from dora_like.identity.staged_records import StagedRecords
from dora_like.identity.unrecorded import read_group_choices, read_hydra_config
from dora_like.identity.variants import Variant, as_if_in, code_of
from dora_like.process.ranks import rank
from dora_like.registry import files, homes, records
from dora_like.registry.attempts import own_attempt, read_attempts
from dora_like.registry.records import Declarations, flatten
from dora_like.registry.store import Registry
from dora_like.registry.work import has_work
from dora_like.runtime.xp import CODE, COMMAND, EXTENDS, XP, Origin, read_xp


class ResumeChanges(NamedTuple):
    """How an attempt that started now would differ from an XP's earlier ones, apart from drift."""

    gained: dict[str, Any]  # The keys that it would be the first to get.
    supplied: comparison.Changes  # Values from the environment, in its last attempt and here.
    kept: list[str]  # The keys that `--on_drift keep` holds back.


class OtherImports(Protocol):
    """Describes the arguments of a program whose defaults depend on `sys.argv` at its import."""

    def differs_for(self, argv: Sequence[str]) -> bool: ...

    def describe(self, argv: Sequence[str]) -> Description: ...

    def refresh(self) -> None: ...


class Recorded:
    def __init__(
        self, schema: Schema, function: Callable[..., Any], sources: Sources, home: str,
        same_source: Callable[[Registry, str, records.Record, Program], bool | None],
        imports: OtherImports,
    ) -> None:  # fmt: skip
        """`same_source` compares the code that an XP ran with a program's, if that is on record."""
        self._home, self._same_source, self._imports = home, same_source, imports
        self._schema, self._function, self._sources = schema, function, sources
        # The arguments that `from_sig` handed out. They lead back to their XP, whatever their hash.
        self.reproduced: dict[str, str] = {}
        self.variant: Variant | None = None  # If set, the program was imported from its snapshot.

    @cached_property
    def _defaults(self) -> SecretDefaults:
        return SecretDefaults.of_the_environment()

    @cached_property
    def _was_sent(self) -> bool:
        """By a laptop. Unlike the working directory, this also holds in a snapshot."""
        return bool(hooks.sent_code(env.ORIGINAL_DIR.get()))

    @cached_property
    def program(self) -> Program:
        return Program(self._function, self._schema.dora, self._schema.program, self._home)

    @cached_property
    def setting(self) -> Setting:
        dora, program = self._schema.dora, self.program
        declared = _declarations_of(dora)
        declared.added = jsonable(declared.added)
        file, snapshot = program.file, ""
        if self.variant:
            file, snapshot = self.variant.file_in_checkout(dora, file), self.variant.snapshot_name
        return Setting(
            declared, dora.is_excluded, self._sources.helper_of, program.name, file, snapshot,
            cache(self._sources.supplier_of),
        )  # fmt: skip

    def refresh(self) -> None:
        """The files and the settings may have changed."""
        self._schema.refresh()
        self._imports.refresh()
        for name in ("program", "setting", "_defaults"):
            vars(self).pop(name, None)

    def registry(self) -> Registry:
        return Registry(self._schema.dora)

    @property
    def for_queries(self) -> Declarations:
        """A table must not split XPs by a key that only the older ones have on record."""
        dora = self._schema.dora
        return replace(
            self.setting.declared, excluded=list(dora.exclude), harmless=list(dora.harmless)
        )

    def store_declarations(self) -> None:
        if not (self._schema.dora.share_xps_with or self.variant):
            records.store_declarations(self.registry(), self.setting.program, self.for_queries)

    def request(self, argv: Sequence[str], extends: str = "") -> Request:
        return self._request(argv, extends, self.variant.code if self.variant else "")

    def _request_as(self, record: records.Record, argv: Sequence[str]) -> Request:
        """Make a request with the parts of this XP's name that no argument gives."""
        return self._request(argv, record.extends, code_of(record.delta))

    def _request(self, argv: Sequence[str], extends: str, code: str) -> Request:
        description = self._describe(argv, extends, code)
        if homes.may_name_an_xp(argv) and homes.mentions(description.delta, today := self._homes()):
            # The signature leaves out where the registry is, so that the project can be moved.
            sig = signature(homes.moved(description.delta, today, homes.ANYWHERE))
            if description.sig:  # It hashes more than the delta.
                sig, anywhere = description.sig, homes.moved(list(argv), today, homes.ANYWHERE)
                with suppress(XPError):
                    sig = self._describe(anywhere, extends, code).sig or sig
            former = description.sig or signature(description.delta)
            description = replace(description, sig=sig, former_sig=former)
        return Request(
            description, self._sources.digest() if description.computed else "", self.setting
        )

    def _homes(self) -> tuple[str, str]:
        return homes.of(self.registry().xps)

    def describe_as_imported(self, argv: Sequence[str]) -> Description:
        if not self._was_sent:
            return self._schema.describe(argv)
        remote = hooks.load("remote", "arguments")
        description: Description = remote.describe_without_tree(self._schema, argv)
        return description

    def _describe(self, argv: Sequence[str], extends: str, code: str) -> Description:
        if self._imports.differs_for(argv):
            description = self._imports.describe(argv)
        else:
            description = self.describe_as_imported(argv)
        if work := env.WORK.get():
            for top in {work["top"], work["source"]} - {work["checkout"]}:
                description = as_if_in(work["checkout"], top, description)
        description = self.variant.as_in_checkout(description) if self.variant else description
        description = _named_by(description, EXTENDS, extends) if extends else description
        description = _named_by(description, CODE, code) if code else description
        return self._defaults.without(description)

    def _request_for(self, record: records.Record, argv: Sequence[str]) -> Request:
        """A recorded XP's arguments may name a key or an option that is gone."""
        with suppress(XPError):
            return self._request_as(record, argv)
        declared = self.setting.declared
        argv = self._schema.renamed(argv, {old: declared.new_name(old) for old in declared.renamed})
        return self._request_as(record, self._schema.still_accepted(argv))

    def xp(
        self,
        sig: str,
        description: Description,
        record: records.Record | None,
        values: Mapping[str, Any] | None = None,
    ) -> XP:
        argv, delta = list(description.argv), list(record.delta if record else description.delta)
        build = self._build_as_another if self._imports.differs_for(argv) else self._schema.build
        make_cfg = partial(build, description.argv, values or {})
        xp = XP(self._schema.dora, sig, argv, delta, description.excluded, make_cfg)
        xp.has_program_cfg = True
        if record:
            xp.origin = Origin(record.basis, record.program)
        if values:
            xp.values = values
        return xp

    def _build_as_another(self, argv: Sequence[str], values: Mapping[str, Any]) -> Any:
        """Build a config with the defaults that an import with these arguments has."""
        ours, theirs = self.describe_as_imported(argv).config, self._imports.describe(argv).config
        defaults = {
            k: v for k, v in theirs.items() if k in ours and not comparison.same(ours[k], v)
        }
        return self._schema.build(argv, {**defaults, **values})

    def compare(self, staged: StagedRecords, sig: str, request: Request) -> Difference:
        record = _record(staged, sig)
        if record.exact == request.exact:
            return Difference()
        config = self._config(staged, sig, request)
        if request.description.groups and not config.groups:  # The first release recorded none.
            config = replace(config, groups=read_group_choices(staged.registry, sig))
        return comparison.compare(request, record, config)

    def was_renamed(self, sig: str, record: records.Record) -> bool:
        """Return True if the XP's program is ours under another name, or has left it nothing."""
        from dora_like.identity.earlier_work import is_blank

        is_same = self._same_source(self.registry(), sig, record, self.program)
        if is_same is None:
            is_same = same_code(record.code, self._sources.digest())
        return is_same or is_blank(self.registry(), sig)

    def changes_for_a_resume(
        self, staged: StagedRecords, sig: str, request: Request
    ) -> ResumeChanges:
        from dora_like.identity.attempt_values import changed_on_resuming

        request, found = self._with_recorded_groups(staged, sig, request)
        today, record = request.description, _record(staged, sig)
        is_answered = found.exchanged and found.exchange in record.declined
        gained = {
            key: today.resolved[key]
            for key, value in found.gained.items()
            if value != {} and not (is_answered or key in today.named or key in today.secret)
            if not names_a_secret(key) and request.supplier_of(key) is not Supplier.JOB
        }
        changed = changed_on_resuming(request, self._config(staged, sig, request))
        supplied = {key: pair for key, pair in changed.items() if key not in found.drifted}
        return ResumeChanges(gained, supplied, list(found.drifted))

    def changed_by_variables(self, sig: str, argv: Sequence[str]) -> list[str]:
        """Return the keys to which this environment gives other values than the XP's."""
        staged = StagedRecords(self.registry())
        if not (record := staged.record(sig)):
            return []
        request, found = self._with_recorded_groups(staged, sig, self._request_for(record, argv))
        drifted = (key for key in found.drifted if key in request.description.config)
        return [key for key in drifted if request.supplier_of(key) is Supplier.ENVIRONMENT]

    def _config(self, staged: StagedRecords, sig: str, request: Request) -> records.Config:
        """Return the recorded config, in which a secret is never another than today's."""
        new_name = self.setting.declared.new_name
        return comparison.with_todays_secrets(staged.config(sig), request.description, new_name)

    def without_secrets(
        self, staged: StagedRecords, sig: str, record: records.Record, request: Request
    ) -> records.Record:
        """Stage the removal of the defaults that were recorded before they counted as secrets."""
        today = request.description
        if not today.secret or record.exact == request.exact:
            return record
        has_its_delta = signature(record.delta) == (today.sig or signature(today.delta))
        if not (has_its_delta or request.arguments in record.arguments):
            return record
        config = staged.config(sig)
        new = comparison.without_secret_defaults(config, today, self.setting.declared.new_name)
        if has_its_delta:
            new = replace(new, delta=list(today.delta))
        if new.encode() != config.encode():
            record = comparison.for_config(replace(record, delta=new.delta), new)
            staged.stage(sig, record, new.encode())
        return record

    def _with_recorded_groups(
        self, staged: StagedRecords, sig: str, request: Request
    ) -> tuple[Request, Difference]:
        """An option may bring groups of its own, whose defaults have changed too."""
        found, chosen = self.compare(staged, sig, request), set[str]()
        while options := {g: old for g, (old, _) in found.regrouped.items() if g not in chosen}:
            chosen.update(options)
            argv = self._schema.merge(request.description.argv, self._schema.choose(options))
            request = self._request_for(_record(staged, sig), argv)
            found = self.compare(staged, sig, request)
        return request, found

    def reproduce(
        self, staged: StagedRecords, sig: str, request: Request, with_lost: bool = False
    ) -> tuple[XP, Request]:
        """The XP with its recorded values, and with arguments that give them today."""
        record, values = _record(staged, sig), {}
        request, found = self._with_recorded_groups(staged, sig, request)
        if with_lost or not found.agrees:
            kept = _kept(sig, request, self._config(staged, sig, request), found)
            values = {**kept, **_lost(found)}
            # Arguments that bring a lost key back would hide that it may have been renamed.
            argv = self._schema.reproduce(
                request.description.argv, kept if found.exchanged else values
            )
            request = self._request_as(record, argv)
            left = self.compare(staged, sig, request)
            values = {} if left.agrees else values
        return self.xp(sig, request.description, record, values), request

    def adopt(
        self, staged: StagedRecords, sig: str, asked: Request | None = None
    ) -> records.Record | None:
        """Stage a record for a folder that has none. `asked` hashes to its signature."""
        if record := staged.rebuild(sig):
            return record
        request, argv = asked, None
        with suppress(XPError):
            argv = records.read_dora_argv(staged.registry, sig)
            if argv is not None and not (asked and asked.description.argv == argv):
                request = self.request(argv)
        if request is None:
            return None
        record, config = request.first_record(request.resolved())
        if asked and signature(record.delta) != sig:
            record.delta = config.delta = list(asked.description.delta)
        record.program = record.program_file = ""  # Whoever made it did not say.
        config = replace(config, program=[], groups=read_group_choices(staged.registry, sig))
        if last_run := read_hydra_config(staged.registry, sig):
            today, is_excluded = config.values, self._schema.dora.is_excluded
            last_run |= self._defaults.as_recorded(last_run)
            last_run |= {key: today[key] for key in request.description.named if key in last_run}
            config.values = {
                key: last_run[key]
                for key in {**today, **last_run}
                if key in last_run and (key in today or not is_excluded(key))
            }
            config.resolved = _still_resolved(request.description, last_run)
            config.outside = {}
            new_name = self.setting.declared.new_name
            config = comparison.without_secret_defaults(config, request.description, new_name)
        elif has_work(staged.registry, sig):
            config.assumed = [key for key in config.values if key not in request.description.named]
        record = comparison.for_config(replace(record, code=""), config)
        staged.stage(sig, record, config.encode())
        return record

    def from_sig(self, sig: str) -> XP:
        """A registered XP. If its arguments no longer parse, its `cfg` is plain data."""
        staged = StagedRecords(self.registry())
        try:
            record = staged.record(sig) or self.adopt(staged, sig)
        except files.DamagedFile as error:
            raise type(error)(messages.damage(staged.registry, sig, error)) from None
        if record is None:
            return self._without_record(staged.registry, sig)
        _write_if_possible(staged, sig)
        if (COMMAND in dict(record.delta)) != bool(self._schema.program):
            return read_xp(staged.registry, sig)  # Our own config would be another XP's.
        try:
            request = self._request_for(record, record.argv)
            was_cut = len(request.description.argv) < len(record.argv)
            xp, request = self.reproduce(staged, sig, request, with_lost=was_cut)
        except files.DamagedFile as error:
            raise type(error)(messages.damage(staged.registry, sig, error)) from None
        except XPError:
            return read_xp(staged.registry, sig)
        self.reproduced[request.arguments] = sig
        return xp

    def _without_record(self, registry: Registry, sig: str) -> XP:
        argv = records.read_dora_argv(registry, sig)
        if argv is None:
            raise files.DamagedFile(
                f"{registry.folder(sig)} holds neither a record nor {records.ARGV_FILE}. Run the "
                "grid or the arguments that made it, to record it again."
            )
        last_run = records.nest(read_hydra_config(registry, sig))
        return XP(registry.dora, sig, argv, [], make_cfg=lambda: last_run)

    def for_job(self, sig: str, argv: Sequence[str], defaults: str = "") -> XP:
        """The XP of a ticket, whatever its arguments would hash to today. `defaults` stands for
        the code at submission: the record may have moved on to later code, and a snapshot not."""
        staged = StagedRecords(self.registry())
        try:
            record = staged.record(sig) or staged.rebuild(sig)
            if record is None:
                raise XPError(f"XP {sig} has lost its record since it was submitted. Submit again.")
            request = self._request_for(record, argv)
            request, found = self._with_recorded_groups(staged, sig, request)
        except files.DamagedFile as error:
            raise type(error)(messages.damage(staged.registry, sig, error)) from None
        if record.exact == request.exact:
            return self.xp(sig, request.description, record)
        config = self._config(staged, sig, request)
        self._explain_computed(sig, request, record, config, found, defaults)
        kept = _kept(sig, request, config, found)
        if kept and found.exchanged:  # The recorded values may select another variant.
            argv = self._schema.reproduce(request.description.argv, kept)
            left = self.compare(staged, sig, self._request_as(record, argv))
        else:
            left = found
        if left.exchanged and left.exchange not in record.declined:
            raise XPError(messages.job_exchange(sig, left))
        if rank() == 0 and found.drifted:
            drifted = messages.values(self._shown(found.drifted))
            console.say(f"XP {sig} runs with the recorded {drifted}.", "note: ")
        return self.xp(sig, request.description, record, {**kept, **_lost(found)})

    def _shown(self, changes: comparison.Changes) -> comparison.Changes:
        """These go to a job's log, and the record may not have been cleaned of a secret yet."""
        hide = self._defaults.secrets.value
        return {key: (hide(key, old), hide(key, new)) for key, (old, new) in changes.items()}

    def _explain_computed(
        self, sig: str, request: Request, record: records.Record, config: records.Config,
        found: Difference, defaults: str,
    ) -> None:  # fmt: skip
        """An edit cannot be told from a default that is right for this machine and must be kept."""
        ran = config.ran_with(self.setting.declared)
        computed = request.description.computed - request.description.outside.keys()
        own, edited = [], {}
        for key, (old, new) in found.drifted.items():
            if key not in ran or comparison.default_digest(key, new) in record.declined:
                continue
            if key in computed and not (
                key in found.suppliers or same_code(defaults, request.code)
            ):
                edited[key] = (old, new)
            elif key in found.by_environment or (
                key in computed and request.supplier_of(key) is not Supplier.FILE
            ):
                own.append(key)
        if edited:
            raise XPError(messages.job_drift(sig, self._shown(edited)))
        for key in own:
            del found.drifted[key]
            found.machine_dependent.append(key)

    @contextmanager
    def starting(self, xp: XP) -> Iterator[None]:
        """Record what this attempt gets that the XP's config does not say."""
        staged, hooks = StagedRecords(self.registry()), []
        record = staged.record(xp.sig) if rank() == 0 else None
        argv = self._schema.reproduce(xp.argv, xp.values) if record else []
        request = record and self._request_as(record, argv).as_built(xp.values)
        if record and request and request.exact != record.exact:
            own = own_attempt(staged.registry, xp.sig)
            earlier = [one for one in read_attempts(staged.registry, xp.sig) if one.folder != own]
            is_first = not earlier and not has_work(staged.registry, xp.sig)
            record_it = cache(partial(self._record_start, xp.sig, request, is_first))
            if any(one.completes(None) for one in earlier):  # It may only evaluate.
                hooks.append(record_it)
            else:
                record_it()
            config, today = self._config(staged, xp.sig, request), request.description.resolved
            ran = config.ran_with(self.setting.declared, resolved=True)
            news = {
                k: v for k, v in today.items() if k not in ran or not comparison.same(ran[k], v)
            }
            if own and news:
                files.write_record(f"{own}/values.json", {"values": news})
        link.before_push.extend(hooks)
        try:
            yield
        finally:
            link.before_push[:] = [hook for hook in link.before_push if hook not in hooks]

    def _record_start(self, sig: str, request: Request, is_first: bool) -> None:
        from dora_like.identity.attempt_values import after_start
        from dora_like.identity.earlier_work import can_resume

        with self.registry().lock():
            staged = StagedRecords(self.registry())
            record, config = _record(staged, sig), staged.config(sig)
            found = self.compare(staged, sig, request)
            # Whatever still differs has been allowed to, as a default that depends on the machine.
            ran = config.ran_with(self.setting.declared)
            found.machine_dependent += [
                key for key in found.drifted
                if key in ran and (key in request.description.computed or key in found.suppliers)
            ]  # fmt: skip
            resumes = not is_first and can_resume(staged.registry, sig)
            new = after_start(request, config, found, is_first, resumes)
            if new != config:
                for note in messages.own_values(request, found, record.machine_dependent):
                    console.say(f"XP {sig}: {note}.", "note: ")
                record = comparison.for_config(comparison.noting(request, record, found), new)
                staged.stage(sig, record, new.encode())
                staged.write([sig])

    def public_argv(self, argv: Sequence[str], sig: str = "") -> list[str]:
        """Return the arguments that other people may get, or raise an XPError that says why not."""
        public = public_argv(self._schema, argv, self._defaults.secrets)
        if not homes.may_name_an_xp(public):
            return public
        former = self.request(public).description.former_sig
        is_portable = former and not sig.startswith(former)
        return homes.moved(public, self._homes(), homes.ANYWHERE) if is_portable else public

    def own_argv(self, public: Sequence[str]) -> list[str]:
        """Return someone's public arguments, with our registry in the paths of other XPs."""
        return list(homes.moved(list(public), homes.ANYWHERE, self._homes()))

    def shared_argv(self, prefix: str) -> list[str] | None:
        """A colleague's arguments, if the `shared` folder has them and they give that signature."""
        from dora_like.registry import shared

        dora = self._schema.dora
        if (sig := shared.find(dora, prefix)) is None:
            return None
        request = self.request(self.own_argv(shared.read_argv(dora, sig)))
        short, former = (
            request.description.sig or signature(request.description.delta),
            request.description.former_sig,
        )
        short = former if former and sig.startswith(former) else short
        if not (sig.startswith(short) and comparison.longest(request, short).startswith(sig)):
            raise XPError(
                f"the shared entry {shared.entry_path(dora, sig)} does not match its signature: "
                f"its arguments give {short} here. Check that you and its owner have the same "
                "code and defaults."
            )
        return request.description.argv


def _still_resolved(today: Description, last_run: Mapping[str, Any]) -> dict[str, Any]:
    """Return today's results of those interpolations that gave the same in Dora's last run."""
    unsure = [key for key, v in today.config.items() if not comparison.same(last_run.get(key), v)]
    unsure += today.outside
    links = {key: str(text) for key, text in today.config.items() if "${" in str(text)}
    for key in unsure:  # The list grows as the doubt spreads.
        name = key.rpartition(".")[2]
        unsure += [one for one, text in links.items() if name in text and one not in unsure]
    return {key: today.resolved[key] for key in links if key not in unsure}


def _kept(sig: str, request: Request, config: records.Config, found: Difference) -> dict[str, Any]:
    """Return the recorded values that must replace today's. A hidden one is not the real one."""
    kept = comparison.recorded_values(request, config, found)
    if keys := [key for key, value in kept.items() if holds_hidden(value) or holds_a_digest(value)]:
        raise XPError(
            f"XP {sig} cannot keep its {messages.some(keys)}: the default has changed, and the old "
            "one held a secret, which was not recorded.\nPut the old default back, add the key to "
            "`exclude`, or run again with --on_drift accept or fork."
        )
    return kept


def _lost(found: Difference) -> dict[str, Any]:
    return {key: value for key, value in found.lost.items() if not holds_hidden(value)}


def _named_by(description: Description, key: str, value: str) -> Description:
    """The same arguments are another XP on top of another's work, or as a variant."""
    return replace(
        description,
        delta=[*description.delta, (key, value)],
        config={**description.config, key: value},
        resolved={**description.resolved, key: value},
        named=description.named | {key},
        arguments=[*description.arguments, [key, value]],
        sig=description.sig and signature([(key, [value, description.sig])]),
    )


def _record(staged: StagedRecords, sig: str) -> records.Record:
    record = staged.record(sig)
    assert record is not None
    return record


def _write_if_possible(staged: StagedRecords, sig: str) -> None:
    """Reading an XP, or running its job, does not fail because its record cannot be updated."""
    if sig not in staged.changes:
        return
    with suppress(files.CannotWrite), staged.registry.lock():
        if not staged.overtaken([sig]):
            staged.write([sig])
            messages.say_notes({sig: staged.changes[sig].notes})


def _declarations_of(dora: DoraConfig) -> Declarations:
    for old, new in dora.renamed.items():
        if not (isinstance(old, str) and isinstance(new, str) and old and new and old != new):
            raise XPError(f"`renamed` takes old and new dotted keys, not {old!r}: {new!r}.")
    added = flatten(dora.added) if dora.added else {}
    for key, value in added.items():
        if value == "OLD_VALUE":
            problem = f"in `added`, replace OLD_VALUE with the {key} that the old runs amount to."
            raise XPError(problem)
    declared = Declarations({}, dict(dora.renamed))
    for old in declared.renamed:
        declared.new_name(old)
    declared.added = declared.translated(added)
    return declared
