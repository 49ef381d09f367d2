"""Sites with rules of their own. A wrapper before the real sbatch stands in for a plugin."""

import re

import pytest
from faults import PARKED, SMALL, assert_each_ran_once, assert_queue_holds, job_ids, sweep
from harness import XP, Project, states, wait_until

SUBMIT = ("grid", "g", "--no_monitoring")
RULES = """
script=$(cat); has() { grep -qE "^#SBATCH $1" <<<"$script"; }
refuse() { echo "sbatch: error: $1" >&2; exit 1; }
%s
exec $REAL "$@" <<<"$script"
"""
HIDDEN = "echo 'slurm_load_node error: Access/permission denied' >&2; exit 1"


@pytest.fixture
def own_project(new_cluster, tmp_path):
    """On a cluster that the test may reconfigure."""
    return Project(tmp_path / "project", new_cluster()).train()


def accounts(project, *words):
    project.cluster.run("sacctmgr", "-i", *words)


def await_accounts(project, text):
    wait_until(lambda: text in project.cluster.run("scontrol", "show", "assoc_mgr"))


def asked(project, row):
    """The job's nodes, CPUs, memory on each node, and time limit."""
    show = ("squeue", "-h", "--states=all", "-j", row["job_id"], "-o", "%D %C %m %l")
    return project.cluster.run(*show).strip()


def doctor(project, code, *flags):
    return {one["check"]: one for one in project.json("doctor", *flags, code=code)}


def test_update_pending_replaces_some_members_of_an_array_and_no_others(slurm_project):
    project = slurm_project.train()
    body = f"for n in range(6):\n    launcher.slurm({PARKED}, time=9 if n in {{}} else 5)(seed=n)"
    project.grid(body.format(()))
    before = job_ids(project.submit())
    project.grid(body.format((1, 5)))
    rows = project.submit("--update_pending")
    assert [n for n in range(6) if rows[n]["job_id"] != before[n]] == [1, 5]
    assert_queue_holds(project, rows)
    assert not any("Held" in reason for reason in project.cluster.queue("%r"))


def test_update_pending_spares_a_member_that_has_just_started(slurm_project):
    project = slurm_project.train()
    hold = "additional_parameters={{'hold': True}}"
    body = (
        f"for n in (1, 2, 3):\n    launcher.slurm({SMALL}, time={{}}, {hold})(seed=n, gate='gate')"
    )
    project.grid(body.format(20))
    before = job_ids(project.submit())
    starts = f"$REAL release {before[0]}; until [ -s $SCRATCH/events.jsonl ]; do sleep 0.1; done"
    project.wrap_command("scontrol", f'[ "$1" != uhold ] || {{ {starts}; }}; exec $REAL "$@"')
    project.grid(body.format(30))
    rows = project.submit("--update_pending")
    assert [row["job_id"] in before for row in rows] == [True, False, False]
    assert "JobHeld" not in project.cluster.run("scontrol", "show", "job", before[0])


def test_a_site_that_routes_jobs_gets_one_that_fits_where_it_goes(own_project):
    project = own_project
    project.cluster.run("scontrol", "update", "PartitionName=cpu", "Default=YES")
    project.cluster.run("scontrol", "update", "PartitionName=main", "MaxTime=90")
    project.grid("launcher.slurm(gpus=4)()")
    refused = project.xp(*SUBMIT, code=1).stderr
    assert "Partition big" in refused and "sbatch said: " in refused
    rules = 'has --partition && refuse "name no partition"; has --gres && set -- "$@" -p main'
    project.wrap_command("sbatch", RULES % rules)
    [row] = project.finish("--check")
    assert asked(project, row) == "2 40 80G 1:30:00"
    assert doctor(project, 0)["default job"]["status"] == "ok"


def test_a_site_that_hides_sinfo_gets_jobs_of_the_right_shape(own_project):
    project = own_project
    project.wrap_command("sinfo", HIDDEN)
    project.wrap_command("sbatch", RULES % 'has --mem=[0-9]{5} && refuse "too much memory"')
    project.grid("launcher.slurm(gpus=4)(seed=1)\nlauncher.slurm(gpus=0, partition='cpu')(seed=2)")
    rows = project.finish("--check")
    assert [asked(project, row) for row in rows] == ["2 40 4G 20:00:00", "1 10 5G 4:00:00"]
    assert doctor(project, 0)["partitions"]["status"] == "warning"


def test_a_site_with_gpus_and_no_gres_gets_ranks_on_several_nodes(slurm_project):
    project = slurm_project
    project.train().wrap_command("sinfo", '$REAL "$@" | sed "s/gpu:[^|]*/(null)/"')
    project.wrap_command("sbatch", RULES % 'has --gres && refuse "Invalid generic resource"')
    assert "{'gres': None}" in doctor(project, 1)["default job"]["detail"].splitlines()[-1]
    project.grid("launcher.slurm(gpus=6, gpus_per_node=3, additional_parameters={'gres': None})()")
    project.finish("--check")
    hosts = [event["host"] for event in project.events("end")]
    assert sorted(map(hosts.count, set(hosts))) == [3, 3]


@pytest.mark.parametrize(
    "rules",
    [
        """has '--(ntasks|cpus)' && refuse 'GPU jobs may not name tasks or CPUs'""",
        """has --ntasks= || refuse 'give --ntasks'; has --mem= && refuse 'no --mem'""",
        """has '--gres=gpu:[0-9]' && refuse 'name a type'; has --requeue && refuse 'no requeue'""",
        """has --gres && refuse 'use --gpus-per-node'; has --signal && refuse 'no signals'""",
    ],
    ids=["no tasks", "ntasks, no mem", "a type, no requeue", "no gres, no signal"],
)
@pytest.mark.full
def test_doctor_finds_the_settings_that_a_site_wants_and_they_work(slurm_project, rules):
    project = slurm_project.train()
    project.wrap_command("sbatch", RULES % rules)
    found = doctor(project, 1)["default job"]["detail"]
    assert "sbatch said: " in found
    remedy = found.partition("Slurm takes it with: ")[2]
    project.grid(f"{remedy}\nlauncher(seed=1)\nlauncher.slurm(gpus=4)(seed=2)")
    rows = project.finish("--check")
    ranks = [sorted(event["rank"] for event in project.events("end", row["sig"])) for row in rows]
    assert ranks == [[0], [0, 1, 2, 3]]
    assert all(event["devices"] for event in project.events("start"))


def test_directives_can_be_replaced_and_the_ranks_follow(slurm_project):
    project = slurm_project.train()
    flags = {"nodes": 2, "ntasks": 6, "time": "1:30:00", "cpus_per_task": 2, "mem": "3G"}
    project.grid(f"launcher.slurm(gpus=0, additional_parameters={flags})()")
    [row] = project.finish("--check")
    assert asked(project, row) == "2 12 3G 1:30:00" and len(project.events("end")) == 6


def test_defaults_shrink_to_every_limit(own_project):
    project, cluster = own_project, own_project.cluster
    accounts(project, "add", "qos", "short", "MaxWall=30", "MaxTRESPerJob=cpu=4,mem=8G")
    accounts(project, "add", "qos", "each", "MaxTRESPerUser=cpu=3", "MaxTRESPerNode=mem=2G")
    accounts(project, "add", "qos", "brief", "MaxTRESMinsPerJob=cpu=100")
    accounts(project, "add", "account", "school", "GrpTRES=mem=5G")
    accounts(project, "add", "account", "lab", "Parent=school")
    accounts(project, "add", "user", "root", "Account=lab", "MaxWall=45", "MaxTRES=cpu=6")
    accounts(project, "modify", "user", "root", "set", "QOS+=short,each,brief")
    accounts(project, "add", "account", "quick", "QOS=short", "DefaultQOS=short")
    accounts(project, "add", "user", "root", "Account=quick")
    await_accounts(project, "Account=quick UserName=root")
    for name, limits in {
        "small": ["MaxMemPerNode=16000", "MaxCPUsPerNode=4"],
        "lean": ["MaxMemPerCPU=500"],
        "ruled": ["QoS=short"],
    }.items():
        cluster.run("scontrol", "create", f"PartitionName={name}", "Nodes=node[1-3]", *limits)
    expected = {
        "partition='small'": "1 4 16000M 20:00:00",
        "partition='lean'": "1 10 5000M 20:00:00",
        "partition='ruled', gpus=4": "2 4 4G 30:00",
        "qos='each'": "1 3 2G 20:00:00",
        "qos='brief'": "1 10 40G 10:00",
        "account='lab'": "1 6 5G 45:00",
        "account='quick'": "1 4 8G 30:00",
    }
    project.grid("\n".join(f"launcher.slurm({s})(seed={n})" for n, s in enumerate(expected)))
    rows = project.finish("--check", timeout=200)
    assert [asked(project, row) for row in rows] == list(expected.values())


def test_a_job_that_can_never_start_is_called_that_and_one_that_waits_its_turn_is_not(own_project):
    project = own_project
    accounts(project, "modify", "qos", "normal", "set", "MaxWall=30", "MaxTRESPU=gres/gpu=1")
    await_accounts(project, "MaxWallPJ=30")
    body = """
launcher(seed=0, gate='gate')
launcher.slurm(time=9)(seed=1)
late = launcher.slurm(time={})(seed=2)
launcher.slurm(gpus={})(seed=3)
launcher.after(late)(seed=4)
"""
    project.grid(body.format(60, 2))
    assert "QOS normal allows 30 minutes" in project.xp(*SUBMIT).stderr

    def judged():
        rows = project.submit()
        return all("QOS" in row["reason"] for row in rows[1:4]) and rows

    _, waits, long, wide, _ = wait_until(judged)
    assert (waits["reason"], waits["hint"]) == ("QOSMaxGRESPerUser", "")
    assert long["reason"].startswith("can never start") and "`time`" in long["hint"]
    assert "allows 1 GPUs" in wide["reason"] and "`gpus`" in wide["hint"]
    project.open_gate()
    assert "Change `time`" in project.xp("grid", "g", "--check", "-i", "0.02", code=1).stdout
    project.grid(body.format(20, 1))
    assert_each_ran_once(project, project.finish("--update_pending"))


def test_a_cap_with_no_job_of_ours_queued_is_an_error(own_project):
    project = own_project
    accounts(project, "modify", "user", "root", "set", "MaxSubmitJobs=0")
    project.wrap_command("scontrol", '[[ $* != *assoc_mgr* ]] && exec $REAL "$@"')  # Hidden.
    await_accounts(project, "MaxSubmitJobs=0")
    sweep(project, [1, 2])
    refused = project.xp("grid", "g", code=1).stderr
    assert "AssocMaxSubmitJobLimit" in refused and "None of your jobs" in refused
    assert not project.outputs.exists()
    assert "AssocMaxSubmitJobLimit" in doctor(project, 1)["default job"]["detail"]


def test_an_account_that_takes_no_jobs_costs_no_job_and_no_work(own_project):
    project = own_project
    accounts(project, "add", "account", "closed")
    accounts(project, "add", "user", "root", "Account=closed", "MaxSubmitJobs=0")
    await_accounts(project, "MaxSubmitJobs=0")
    sweep(project, [1, 2], PARKED)
    rows = project.submit()
    sweep(project, [1, 2], f"{PARKED}, account='Closed'")
    for flags in (["--update"], ["--clear", "--yes"]):
        assert "allows no submissions" in project.xp(*SUBMIT, *flags, code=1).stderr
        assert_queue_holds(project, rows)
    project.xp("doctor", env={"SBATCH_ACCOUNT": "closed"}, code=1)


@pytest.mark.parametrize("flag", ["--update", "--update_pending"])
def test_a_bad_setting_that_a_full_queue_hides_costs_one_job_at_most(own_project, flag):
    project = own_project
    accounts(project, "modify", "qos", "normal", "set", "MaxSubmitJobsPerUser=3")
    sweep(project, [1, 2, 3], PARKED)
    before = job_ids(project.submit())
    await_accounts(project, "MaxSubmitJobsPU=3")
    sweep(project, [1, 2, 3], f"{PARKED}, additional_parameters={{'reservation': 'typo'}}")
    assert "reservation is invalid" in project.xp(*SUBMIT, flag, code=1).stderr
    assert sorted(project.cluster.queue()) == before[1:]
    sweep(project, [1, 2, 3], PARKED)
    project.submit()
    sweep(project, [1, 2, 3], f"{PARKED}, time=7")
    assert states(project.submit(flag)) == ["PENDING"] * 3
    assert project.cluster.queue("%l") == ["7:00"] * 3


def test_a_qos_overrules_the_association_and_a_limit_of_no_jobs_is_hopeless(own_project):
    project = own_project
    accounts(project, "add", "qos", "wide", "MaxWall=600", "MaxTRESPerJob=gres/gpu=4")
    accounts(project, "add", "qos", "shut", "MaxJobsPerUser=0")
    limits = ("MaxWall=30", "MaxTRES=gres/gpu=1", "QOS+=wide,shut")
    accounts(project, "modify", "user", "root", "set", *limits)
    await_accounts(project, "MaxWallPJ=30")
    project.grid("launcher.slurm(gpus=2, qos='wide')(seed=1)\nlauncher.slurm(qos='shut')(seed=2)")
    assert "association" not in project.xp(*SUBMIT).stderr
    wide, shut = project.finish(timeout=200)
    assert wide["state"] == "COMPLETED" and asked(project, wide).endswith("10:00:00")
    assert shut["reason"].startswith("can never start: QOS shut allows no jobs")


def test_a_cluster_at_max_job_count_takes_what_fits_and_says_why(new_cluster, tmp_path):
    cluster = new_cluster(NO_ACCOUNTING="1", EXTRA_CONF="MaxJobCount=6")
    project = Project(tmp_path / "project", cluster).train()
    sweep(project, range(12), PARKED)
    rows = project.submit(timeout=100)  # One sbatch alone would try for 120 s.
    sent = [row for row in rows if row["state"] == "PENDING"]
    assert 0 < len(sent) <= 6 and set(states(rows[len(sent) :])) == {"WAITING"}
    assert "sbatch said: " in rows[-1]["hint"]
    assert_queue_holds(project, sent)


def test_a_command_that_waits_on_slurm_keeps_saying_so(slurm_project):
    project = slurm_project.train()
    project.wrap_command(
        "sbatch", 'until [ -e $SCRATCH/gate ]; do sleep 0.1; done; exec $REAL "$@"'
    )
    sweep(project, [1], PARKED)
    command = project.start(XP, *SUBMIT)
    waits = [
        re.fullmatch(r"Waiting for sbatch \((\d+) s\)\n", command.stderr.readline()) for _ in "12"
    ]
    assert int(waits[1][1]) - int(waits[0][1]) <= 10
    project.open_gate()
    assert command.wait() == 0


def test_a_job_whose_setup_takes_slurm_off_its_path_runs(slurm_project):
    project = slurm_project.train()
    setup = ["export PATH=/nowhere"]
    project.grid(
        f"launcher.slurm(gpus=4, setup={setup}, max_failures=1)(fail='once', fail_times=1)"
    )
    assert project.finish("--check")[0]["attempts"] == 2


@pytest.mark.parametrize("fault", ["exit 127", "echo Access/permission denied >&2; exit 1"])
def test_a_failed_job_does_not_wait_for_an_scontrol_that_cannot_work(slurm_project, fault):
    project = slurm_project.train()
    project.wrap_command("scontrol", f'[ -z "$SLURM_JOB_ID" ] || {{ {fault}; }}; exec $REAL "$@"')
    sweep(project, [1], arguments="fail='bad shape'")
    assert "bad shape" in project.finish(timeout=120)[0]["reason"]  # It would wait for 900 s.


def test_a_signal_that_submitit_was_asked_for_is_said_to_be_ignored(slurm_project):
    sweep(slurm_project.train(), [1])
    shown = slurm_project.xp("grid", "g", "--dry_run", env={"SUBMITIT_PREEMPT_SIGNAL": "USR1"})
    assert "SUBMITIT_PREEMPT_SIGNAL=USR1 is ignored" in shown.stderr
