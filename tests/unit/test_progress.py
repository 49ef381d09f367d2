"""`progress`, on records of every combination, and those who ask it."""

from copy import deepcopy

from harness import examples
from hypothesis import given, settings
from hypothesis import strategies as st

from dora_like import XP, DoraConfig, State
from dora_like.registry import packs
from dora_like.registry.attempts import Attempt, Outcome, Start
from dora_like.registry.jobs import Intent, Job
from dora_like.registry.progress import progress
from dora_like.registry.states import ENDED, SUCCEEDED
from dora_like.shepherd.facts import Facts
from dora_like.shepherd.state import state_of

MANY = settings(max_examples=examples(1500))
TROUBLE = ["failed", "timeout", "preempted", "node_failure", "cancelled"]
of_jobs = st.builds(Outcome, st.sampled_from(["completed", "stopped"])) | st.builds(
    Outcome, st.sampled_from(TROUBLE), requeued=st.booleans()
)
of_runs = st.builds(
    Outcome,
    st.sampled_from(["completed", "failed", "cancelled"]),
    changed=st.sampled_from(["", "model.pt"]),
)


@st.composite
def records(draw):
    """A job or none, and attempts of it, of a job that it replaced, and of `xp run`."""
    attempts = []
    for number, token in enumerate(
        draw(st.lists(st.sampled_from(["t", "old", ""]), max_size=4)), 1
    ):
        start = Start("h", 1, "", [], {}, 0, token=token, job_id="1")
        if not token:
            start.excluded = draw(st.sampled_from([{}, {"show": True}]))
            start.evaluates = draw(st.booleans())
        outcome = draw(st.none() | (of_jobs if token else of_runs))
        successes = st.sampled_from([None, Outcome("completed"), Outcome("stopped")])
        presumed = draw(successes) if token and not outcome else None
        attempts.append(Attempt(f"attempts/{number}", start, outcome, presumed=presumed))
    job = Job("t", None, "slurm", "u", "h", "c", 0, {}, ids=["1"])
    job.intent = draw(st.sampled_from(Intent))
    job.attempts_before = draw(st.integers(0, len(attempts)))
    return draw(st.sampled_from([job, job, job, None])), attempts


def in_the_table(job, attempts):
    """Return the state that it shows once the backend has forgotten the job."""
    lives = {one.number: 5 for one in attempts}
    xp = XP(DoraConfig(), "0" * 8, [], [])
    return state_of(Facts(xp, 9, job=job, attempts=attempts, was_sent=True, signs_of_life=lives))


@MANY
@given(records())
def test_the_table_and_a_pack_agree_with_the_records(found):
    before = deepcopy(found)
    state, shown = progress(*found).state, in_the_table(*found).status
    if state in ENDED or state is State.NEW:
        assert shown is state
    else:
        assert shown in (State.LOST, State.WAITING)
    assert not (packs.awaits(*found, "t") and shown is not State.LOST)
    assert found == before


@MANY
@given(records())
def test_a_lost_last_step_changes_no_state(found):
    job, attempts = found
    recorded = [
        Attempt(one.folder, one.start, one.presumed) if one.presumed else one for one in attempts
    ]
    assert progress(job, attempts).state is progress(job, recorded).state


@MANY
@given(records())
def test_only_an_attempt_since_the_job_was_sent_can_make_a_success(found):
    job, attempts = found
    since = attempts[job.attempts_before if job else 0 :]
    state = progress(job, attempts).state
    assert state is progress(job, since).state
    if state in SUCCEEDED:
        ends = [one.ending.end for one in since if one.ending and not one.start.evaluates]
        assert state.lower() in ends
