"""`state_of`, on facts of every combination."""

from copy import deepcopy

from hypothesis import given, settings
from hypothesis import strategies as st

from dora_like import XP, DoraConfig, State
from dora_like.backends.protocol import JobStatus
from dora_like.registry import format1
from dora_like.registry.attempts import Attempt, Outcome, Start
from dora_like.registry.causes import Cause
from dora_like.registry.jobs import Intent, Job
from dora_like.registry.states import LIVE, SUCCEEDED
from dora_like.shepherd.facts import Facts
from dora_like.shepherd.state import final_of, state_of

ENDS = ["completed", "stopped", "failed", "timeout", "preempted", "node_failure", "cancelled"]
SAID = [
    *sorted(LIVE),
    *map(State, ["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"]),
]
outcomes = st.builds(
    Outcome, st.sampled_from(ENDS), st.just("why"), requeued=st.booleans(), ended=st.just(9)
)


@st.composite
def any_facts(draw):
    job = Job("t", None, "slurm", "u", "h", "c", 0, {}, ids=["1"])
    job.intent = draw(st.sampled_from(Intent))
    job.why_cancelled = "" if job.intent is Intent.RUN else "by us"
    start = Start("h", 1, "", [], {}, 0, gpus=1, token="t", job_id="1")
    ended = draw(st.lists(st.none() | outcomes, max_size=3))
    attempts = [Attempt(f"attempts/{n}", start, outcome) for n, outcome in enumerate(ended, 1)]
    listed = draw(st.lists(st.sampled_from(SAID), max_size=1))
    return Facts(
        XP(DoraConfig(), "0" * 8, [], []), 1000, job=job, attempts=attempts,
        last_attempt=len(attempts), was_sent=draw(st.booleans()),
        listed=[JobStatus("1", state) for state in listed],
        signs_of_life={attempt.number: 5 for attempt in attempts},
    )  # fmt: skip


@settings(max_examples=400)
@given(any_facts())
def test_only_a_recorded_success_is_one_and_only_the_queue_makes_a_job_live(facts):
    before = deepcopy((facts.job, facts.attempts, facts.listed, facts.orphans))
    sheep = state_of(facts)
    succeeded = any(one.outcome and one.outcome.is_success for one in facts.attempts)
    assert (sheep.status in LIVE) == bool(facts.live)
    assert (sheep.status in SUCCEEDED) == (succeeded and not facts.live)
    assert (facts.job, facts.attempts, facts.listed, facts.orphans) == before


@settings(max_examples=400)
@given(any_facts())
def test_a_cached_end_gives_the_same_sheep(facts):
    if final := final_of(facts):
        cached = Facts(facts.xp, job=facts.job, final=final, last_attempt=facts.last_attempt)
        assert state_of(cached) == state_of(facts)


def test_records_of_the_first_release_get_their_values_from_their_words():
    rule = "(min valid.loss, grace 2, factor 3)"
    reason = f"ranked 3 of 3 at rung 2 {rule}"
    final, outcome = {"state": "STOPPED", "reason": reason}, {"end": "stopped", "reason": reason}
    report = {"result": "error", "error": "CUDA out of memory"}
    format1.upgrade(final, "xps/0a/.xp/final.json")
    format1.upgrade(outcome, "xps/0a/.xp/attempts/1/outcome.json")
    format1.upgrade(report, "xps/0a/.xp/attempts/1/rank-0.json")
    assert final["stopped_by"] == outcome["stopped_by"] == [rule]
    assert report["cause"] is Cause.GPU_MEMORY
    held = {"the queue takes no more of your jobs": "queue_full", "parent 0a is FAILED": "parent"}
    for words, cause in held.items():
        record = {"token": "t", "held": words}
        format1.upgrade(record, "xps/0a/.xp/job.json")
        assert record["hold"] == {"reason": words, "cause": Cause(cause), "refusal": ""}
