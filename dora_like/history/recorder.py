"""What a program's calls put in its log.

How an attempt relates to the earlier ones is decided by what it loads, and is written only with its
first push or save. So a run that only reads changes nothing.
"""

import os
from collections.abc import Iterator, KeysView
from contextlib import suppress
from dataclasses import dataclass

from dora_like import console
from dora_like.history import log, resuming, roles, turns
from dora_like.history.log import Begin, Run
from dora_like.history.reader import History
from dora_like.history.rows import Row, encode_line
from dora_like.history.writer import Line, LogWriter, MemoryLog, next_number
from dora_like.process.ranks import rank
from dora_like.registry import files
from dora_like.registry.history_files import OUTSIDE, LogName, writer_of
from dora_like.registry.records import flatten


@dataclass
class Resume:
    """Where in the logs a checkpoint was saved. With no `mark`, none was found."""

    mark: int | None = None
    presumed_at: int | None = None  # The position of a row that may not be the checkpoint's.
    restored: Row | None = None  # The checkpoint's own row, if it was never pushed.
    is_a_guess: bool = False  # Nothing has shown yet that the program saves before it pushes.


@dataclass
class _Loaded:
    """What the program has loaded, for a child process that pushes before it."""

    how: log.How
    mark: int


class Recorder:
    """It serves one attempt, or one Link outside any. Only rank 0 writes to the disk."""

    def __init__(self, history: History | None) -> None:
        self.history = history
        self.attempt = roles.own_attempt(history.xp_folder) if history else ""
        self.writer = writer_of(self.attempt) if self.attempt else OUTSIDE
        self.evaluates = bool(history and roles.is_evaluating(history.xp_folder))
        self.may_hide = False  # Whether the last write may have changed earlier rows.
        self._on_disk = bool(history) and rank() == 0
        self._log: LogWriter | MemoryLog | None = None if self._on_disk else MemoryLog(self.writer)
        self._has_begun = self._has_older = self._has_noted_order = False
        self._decision: Begin | None = None
        self._decider = 0  # The pid that has decided, if the log had begun by then.
        self._may_only_add = self._loaded_best = False
        self._saver = 0  # The pid of the process that last saved a checkpoint.
        self._awaits_a_read = False
        self._rows_at_risk = 0  # A fresh start hides these, unless the program turns out to resume.
        self._presumed_at: int | None = None  # That row goes if a push comes before a save.
        self._pushes_of: dict[str, int] = {}  # By metric. Its first few may hide earlier values.

    def load(self) -> None:
        keeps_resuming = self.attempt and self._decision and self._decision.how == "resumed"
        if not (keeps_resuming or self._find_log()):
            self._decide(Begin("loaded"))

    def load_best(self) -> None:
        """A program that starts by loading the best checkpoint evaluates it."""
        is_resuming = self._decision and self._decision.how == "resumed"
        if not (is_resuming or self._find_log() or self.evaluates):
            self.evaluates = self._loaded_best = True

    def resume(self, resume: Resume) -> None:
        has_begun = self._find_log()
        if self._loaded_best and not has_begun:
            self.evaluates = self._loaded_best = False
        if self.evaluates or (has_begun and roles.is_a_child() and self._saver != os.getpid()):
            return  # It evaluates, perhaps while another process trains on.
        if resume.mark is not None:
            self._decide(Begin("resumed", resume.mark))
            is_done = not self.attempt or roles.was_completed(self.attempt)
            self._may_only_add = is_done or self._saver == os.getpid()
            self._presumed_at = resume.presumed_at
        elif self.attempt and (self._has_older or not has_begun):
            self._decide(Begin("anew", self._log.log.start if self._log and has_begun else 0))
        if resume.restored and not self._may_only_add:
            # It is written at once, since the program may have no step left to push.
            self.write([log.Restored(resume.is_a_guess), encode_line(resume.restored, None)])
        elif has_begun and self._decision and not self._may_only_add:
            self.write([])  # A child may push next.

    def _decide(self, decision: Begin) -> None:
        self._decision, self._decider = decision, os.getpid() if self._has_begun else 0
        self._may_only_add, self._presumed_at = False, None
        is_first = self._on_disk and self.attempt and not (self._has_begun or roles.is_a_child())
        if is_first and self._has_earlier_rows():
            loaded = _Loaded(decision.how, decision.mark)
            files.write_record(f"{self.attempt}/loaded.json", vars(loaded))

    def push(self, row: Row, step: float | None) -> int:
        """Return the row's position."""
        may_hide, is_in_its_loop = self.evaluates, False
        if self._decision or self._presumed_at or self._has_older or not self._has_begun:
            names = flatten(row).keys()
            if self._may_only_add and self._decision and self._only_adds(names):
                self._decide(Begin("loaded"))
            if self._presumed_at and step is None:
                self.write([log.Drop(self._presumed_at, self._presumed_at + 1)])
                self._presumed_at, may_hide = None, True
            for name in names:
                self._pushes_of[name] = seen = self._pushes_of.get(name, 0) + 1
                may_hide |= seen <= (1 if step is None else 3)
                is_in_its_loop |= seen > 1
        at = self.write([encode_line(row, step)], may_hide and (self._has_older or not self._log))
        if step is not None:
            self._rows_at_risk = 0  # Its steps say what is replaced.
        if is_in_its_loop or not self.attempt:  # What it reads from now on is no sign of a resume.
            self._awaits_a_read = False
            self.warn_of_a_fresh_start()
        return at

    def _only_adds(self, names: KeysView[str]) -> bool:
        """Return True for a row such as an evaluation pushes. Training would repeat its metrics."""
        assert self.history
        known = self.history.summary().last.keys()
        return bool(names - known) and not any(
            block.columns.keys() <= names for run in self.history.runs() for block in run.blocks
        )

    def warn_of_a_fresh_start(self) -> None:
        rows, self._rows_at_risk = self._rows_at_risk, 0
        if rows and self._pushes_of:
            console.warn(
                "the history starts again, and no longer shows its "
                f"{console.plural(rows, 'row')}.\n"
                "A program continues its history by calling `xp.link.load()` first, or by "
                "resuming from `xp.checkpoints`."
            )

    def save(self) -> int:
        """Return the position at which a checkpoint is saved now."""
        assert self.history
        start = roles.start_of(self.attempt) if self._loaded_best else None
        if start and not start.is_training and roles.was_completed(self.attempt):
            why = "It has begun by loading the best checkpoint of a completed XP."
            raise roles.refusal(self.history.xp_folder, "save a checkpoint", why)
        roles.refuse_if_evaluating(self.history.xp_folder, "save a checkpoint")
        self._saver = os.getpid()
        self._presumed_at = None
        trains_after_all = self.evaluates and self._find_log()
        self.evaluates, self._loaded_best = False, False
        if not (self._find_log() or self._has_earlier_rows()):
            return log.position(next_number(self.history))
        if self._decision or trains_after_all or not self._has_begun:
            self.write([log.Role(False)] if trains_after_all else [], trains_after_all)
        assert isinstance(self._log, LogWriter)
        return self._log.end()

    def write(self, lines: list[Line], may_hide: bool = False) -> int:
        """Append lines, after any that say how the attempt began. Return where they start."""
        opening: list[Line] = []
        if not self._has_begun:
            with turns.taken(self.history.path if self.history and self._on_disk else ""):
                if not self._find_log():
                    return self._begin(lines)
        if self._decision and self._decider == os.getpid() and self._decision.how != "loaded":
            opening, self._has_older, self._rows_at_risk = [self._decision], True, 0
        if self._awaits_a_read and resuming.has_read_earlier_work(self.attempt):
            opening, self._awaits_a_read = [*opening, log.Continues()], False
            self._rows_at_risk = 0
        try:
            return self._append(opening, lines, may_hide)
        except FileNotFoundError:  # The log was deleted. The view may still have its rows.
            self._log, self._has_begun, self._decision = None, False, Begin("loaded")
            return self.write(lines, may_hide)

    def _begin(self, lines: list[Line]) -> int:
        if self.history and self._on_disk and not self.attempt:
            roles.refuse_beside_format_1(self.history)
            # A notebook that pushes to an XP only adds, unless it edits the history or trains.
            is_deliberate = self._saver or any(isinstance(line, log.Drop) for line in lines)
            has_attempts = bool(files.list_folder(f"{self.history.log_folder}/attempts"))
            self.evaluates |= has_attempts and not is_deliberate
        opening = self._opening()
        if self._log is None:
            assert self.history
            self._log = LogWriter.begin(self.history, self.writer)
        logs = self.history.logs() if self.history else []
        self._has_older = logs not in ([], [self._log.log.name])
        self._awaits_a_read = (
            self._has_older and bool(self.attempt) and opening == [Begin("unloaded")]
        )
        starts_again = opening == [Begin("unloaded")] and self._on_disk and self._has_older
        if self.history and starts_again and self._has_earlier_rows(self._log.log.name):
            self._rows_at_risk = self.history.summary().rows
        at = self._append(opening, lines, self._has_older)
        self._has_begun = True
        return at

    def _append(self, opening: list[Line], lines: list[Line], may_hide: bool) -> int:
        assert self._log
        has_controls = any(type(line) is not str for line in lines)
        self.may_hide = may_hide or has_controls or (bool(opening) and self._has_older)
        at = self._log.append([*opening, *lines], self.may_hide)
        self._decision = None
        return at + sum(len(log.encode(one)) + 1 for one in opening if not isinstance(one, str))

    def _opening(self) -> list[Line]:
        """Return the lines with which this attempt's log would begin now."""
        decision = self._decision
        if not decision and self.attempt and self._on_disk:
            loaded = files.read_if_sound(_Loaded, f"{self.attempt}/loaded.json")
            decision = Begin(loaded.how, loaded.mark) if loaded else None
        opening: list[Line] = [decision or Begin("unloaded")]
        if not decision and self.attempt and resuming.has_read_earlier_work(self.attempt):
            opening.append(log.Continues())
        return [*opening, log.Role(True)] if self.evaluates else opening

    def _find_log(self) -> bool:
        """Return True if this attempt has begun its log, in this process or in another."""
        if not self._has_begun and self._on_disk and self.attempt:
            assert self.history
            with turns.taken(self.history.path):  # Another process may be writing its first lines.
                found = LogWriter.of(self.history, self.writer)
            if found:
                self._log, self._has_begun, self._decision = found, True, None
                self._has_older = len(self.history.logs()) > 1
        return self._has_begun

    def _has_earlier_rows(self, own: LogName | None = None) -> bool:
        """Return True if there is a log of pushed rows, other than `own`."""
        with suppress(files.DamagedFile):
            logs = self.history.opened_logs() if self.history else []
            return any(not one.name.is_read and one.name != own for one in logs)
        return False

    def shown(self, is_whole: bool) -> Iterator[Run]:
        """Yield the history as the next push would leave it, or only this attempt's rows."""
        has_begun = self._find_log()
        if not (is_whole or has_begun):
            return
        more = [self._log.log] if isinstance(self._log, MemoryLog) else []
        if (
            self._decision
            and not self.evaluates
            and self._decider == (os.getpid() if has_begun else 0)
        ):
            more.append(MemoryLog(self.writer, [self._decision]).log)
        first = self._log.log.start if self._log and not is_whole else 0
        # A program may count its epochs by its rows, so a training sees only those that it pushed.
        sees_read = self.evaluates or not self.attempt
        history = self.history or History(os.devnull + "/none")
        for run in history.runs(
            more,
            lambda name: (
                (sees_read or not name.is_read)
                and (self._on_disk or not self.attempt or name.writer != self.writer)
            ),
        ):
            if run.bounds[0] >= first:
                yield run

    def missed(self) -> tuple[int, int]:
        """Return the positions of what other processes wrote before this one's last write."""
        if not isinstance(self._log, LogWriter):
            return 0, 0
        return self._log.log.start + self._log.missed[0], self._log.log.start + self._log.missed[1]

    def has_news(self) -> bool:
        """Return True if another process has written since this one last did."""
        own = self._log if self._find_log() else None
        return isinstance(own, LogWriter) and own.end() != own.log.start + own.size

    def own_runs(self, after: int) -> Iterator[Run]:
        """Yield the rows of this attempt from a position on, whether they are shown or not."""
        if self._find_log() and self._log:
            yield from self._log.log.runs(after)

    def end(self) -> int:
        """Return the position after all that is written."""
        if isinstance(self._log, LogWriter):
            return self._log.end()
        if self._log:
            return self._log.log.start + len(self._log.log.content)
        assert self.history
        outlines = self.history.outlines()  # The last log may be that of a job that goes on.
        return log.position(outlines[-1].log.number, outlines[-1].end) if outlines else 0

    def note_that_it_pushes_first(self) -> None:
        """Take back the rows that were restored on the guess that this program saves first."""
        if self._has_older and not self._has_noted_order:
            self._has_noted_order = True
            assert self.history
            if any(part.guessed for one in self.history.outlines() for part in one.parts):
                self.write([log.PushesFirst()])
