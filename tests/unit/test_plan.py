from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dora_like import XP, DoraConfig, Sheep, SlurmConfig, State, SubmitRules, XPError
from dora_like.early_stop.rungs import StopRule
from dora_like.registry.causes import Cause
from dora_like.registry.jobs import Intent, Job
from dora_like.registry.states import LIVE
from dora_like.shepherd.cost import most_gpu_hours
from dora_like.shepherd.plan import SENDS, Goal, Verb, Wanted, decide, plan

RULES = ["retry", "update", "update_pending", "replace", "replace_done"]


def sheep(state, sig="a", parents=(), **fields):
    job = Job("t", None, "slurm", "u", "h", "c", 0, {"gpus": 2}, dict.fromkeys(parents, "t"))
    job, live = None if state is State.NEW else job, ["1"] if state in LIVE else []
    return Sheep(XP(DoraConfig(), sig, [], []), job, state, live_ids=live, **fields)


def wanted(one, gpus=2, **fields):
    return Wanted(one.xp, SlurmConfig(gpus=gpus), **fields)


@pytest.mark.parametrize(
    "state, gpus, resubmitted_with",
    [
        (State.PENDING, 4, {"update_pending", "update", "replace"}),
        (State.RUNNING, 4, {"update", "replace"}),
        (State.SUSPENDED, 4, {"update", "replace"}),
        (State.PENDING, 2, {"replace"}),
        (State.RUNNING, 2, {"replace"}),
        (State.FAILED, 4, {"retry"}),
        (State.CANCELLED, 2, {"retry"}),
        (State.TIMEOUT, 2, {"retry"}),
        (State.OUT_OF_MEMORY, 2, {"retry"}),
        (State.LOST, 2, {"retry"}),
        (State.COMPLETED, 4, {"replace_done"}),
        (State.STOPPED, 2, {"replace_done"}),
        (State.UNKNOWN, 4, set()),
    ],
)
def test_each_row_of_the_submit_rules(state, gpus, resubmitted_with):
    one = sheep(state)
    asked = wanted(one, gpus, from_a_grid=False)
    assert decide(one, asked, SubmitRules()).verb is Verb.KEEP
    sends = {r for r in RULES if decide(one, asked, SubmitRules(**{r: True})).verb in SENDS}
    assert sends == resubmitted_with


def test_a_kept_job_says_what_differs():
    one = sheep(State.RUNNING)
    action = decide(one, wanted(one, gpus=4), SubmitRules())
    assert (action.differs, action.reason) == (True, "gpus: 2 -> 4")


def test_naming_a_default_is_no_change():
    one = sheep(State.PENDING)
    asked = Wanted(one.xp, SlurmConfig(gpus=2, time=1200, mem_per_gpu=40))
    assert decide(one, asked, SubmitRules(update=True)).verb is Verb.KEEP


def test_a_stopped_xp_goes_on_only_once_its_rule_is_gone():
    rule = StopRule("loss", "min", 2, 3)
    one = sheep(State.STOPPED, stopped_by=[str(rule)])
    everything = SubmitRules(retry=True, update=True, replace=True)
    assert decide(one, wanted(one, stop_rule=rule), everything).verb is Verb.KEEP
    assert decide(one, wanted(one), SubmitRules()).verb is Verb.SUBMIT


def test_a_job_pending_for_too_long_is_given_up_unless_it_waits_for_a_parent():
    one = sheep(State.PENDING, pending_since=1000)
    asked = Wanted(one.xp, SlurmConfig(gpus=2, max_pending=1))
    assert decide(one, asked, SubmitRules(), now=1059).verb is Verb.KEEP
    assert decide(one, asked, SubmitRules(), now=1061).verb is Verb.CANCEL
    one = replace(one, cause=Cause.DEPENDENCY)
    assert decide(one, asked, SubmitRules(), now=1061).verb is Verb.KEEP


def test_retry_covers_a_job_that_is_still_being_cancelled():
    one = sheep(State.RUNNING)
    one.job.intent = Intent.CANCEL
    assert decide(one, wanted(one), SubmitRules()).verb is Verb.KEEP
    assert decide(one, wanted(one), SubmitRules(retry=True)).verb is Verb.REPLACE


@pytest.mark.parametrize(
    "token, parents, rules, verb",
    [
        ("t", ("a",), {}, Verb.KEEP),
        ("newer", ("a",), {}, Verb.REPLACE),
        ("t", ("a", "c"), {}, Verb.REPLACE_PENDING),
        ("t", (), {}, Verb.KEEP),
        ("t", (), {"update_pending": True}, Verb.REPLACE_PENDING),
    ],
)
def test_a_pending_child_follows_its_parents_and_loses_one_only_on_request(
    token, parents, rules, verb
):
    observed = {sig: sheep(State.RUNNING, sig) for sig in "ac"}
    child = observed["b"] = sheep(State.PENDING, "b", ("a",), cause=Cause.DEPENDENCY)
    observed["a"].job.token = token
    [action] = plan(
        [wanted(child, parents=parents)], observed, Goal(SubmitRules(**rules)), (), "slurm"
    )
    assert action.verb is verb


@pytest.mark.parametrize(
    "goal, steps",
    [
        (Goal(cancels=True), "cancel a, keep b, cancel c"),
        (Goal(clearing=Verb.CLEAR), "clear a, clear b, replace a, submit b, keep c"),
        (Goal(clearing=Verb.CLEAR, not_cleared={"a": "x"}), "clear b, keep a, submit b, keep c"),
        (
            Goal(cancels=True, clearing=Verb.SET_ASIDE),
            "set aside a, set aside b, cancel a, keep b, cancel c",
        ),
    ],
)
def test_cancelling_and_clearing_are_planned_too(goal, steps):
    states = {"a": State.RUNNING, "b": State.COMPLETED, "c": State.RUNNING}
    observed = {sig: sheep(state, sig) for sig, state in states.items()}
    actions = plan([wanted(observed[sig]) for sig in "ab"], observed, goal, dropped=["c"])
    assert ", ".join(f"{action.verb.value} {action.sig}" for action in actions) == steps


def test_a_cycle_is_refused():
    a, b = sheep(State.NEW, "a"), sheep(State.NEW, "b")
    listed = [wanted(a, parents=("b",)), wanted(b, parents=("a",))]
    with pytest.raises(XPError, match="wait for each other"):
        plan(listed, {"a": a, "b": b}, Goal())


def test_the_most_gpu_hours_count_every_timeout_and_retry():
    slurm = SlurmConfig(gpus=4, max_num_timeout=2, max_failures=1)
    assert most_gpu_hours(slurm, 30) == (2, 8)
    assert most_gpu_hours(SlurmConfig(gpus=1, dependents=2), 60) == (1, 3)
    assert most_gpu_hours(SlurmConfig(max_failures=-1), 60) == (1, float("inf"))
    assert most_gpu_hours(SlurmConfig(gpus=0), None) == (0, 0)


@st.composite
def grids(draw):
    observed, listed = {}, []
    for number in range(draw(st.integers(1, 7))):
        sig = str(number)
        parents = tuple(draw(st.sets(st.sampled_from(sorted(observed))))) if observed else ()
        observed[sig] = sheep(draw(st.sampled_from(State)), sig, parents)
        if draw(st.integers(0, 3)):
            gpus = draw(st.sampled_from([2, 4]))
            listed.append(wanted(observed[sig], gpus, parents=parents))
    return draw(st.permutations(listed)), observed


@given(grids(), st.builds(SubmitRules, **{rule: st.booleans() for rule in RULES}))
def test_a_plan_is_always_safe(grid, rules):
    listed, observed = grid
    needed = {sig for one in listed for sig in (one.xp.sig, *one.parents)}
    dropped = observed.keys() - needed
    actions = plan(listed, observed, Goal(rules), dropped, "slurm")
    done = {}
    for action in actions:
        sig, state = action.sheep.xp.sig, action.sheep.status
        assert sig not in done and action.reason
        assert state is not State.UNKNOWN or action.verb is Verb.KEEP
        assert action.verb is not Verb.SUBMIT or state not in LIVE
        has_started = observed[sig].status in (State.RUNNING, State.SUSPENDED)
        assert (action.verb is Verb.CANCEL) == (sig in dropped and not has_started)
        for parent in action.wanted.parents if action.verb in SENDS else ():
            coming = done.get(parent) in SENDS or observed[parent].status in LIVE
            assert coming or observed[parent].status is State.COMPLETED
        done[sig] = action.verb
    live_dropped = {sig for sig in dropped if observed[sig].status in LIVE}
    assert done.keys() >= {one.xp.sig for one in listed} | live_dropped
