"""Dora's job files, as Dora 0.1.13 and submitit 1.5 write them."""

import json
import os

import pytest

from dora_like.conf import DoraConfig
from dora_like.registry.dora_jobs import dora_end_state, read_dora_job
from dora_like.registry.files import DamagedFile
from dora_like.registry.store import Registry

SIG = "4c234bbd"
INFO = "submitit INFO (2025-12-25 06:17:38,036) - "
START = INFO + "Starting with JobEnvironment(job_id=1, hostname=node1, local_rank=0(1))\n"
SUCCESS = INFO + "Job completed successfully\n"
CRASH = "submitit ERROR (2025-12-25 06:17:47,668) - Submitted job triggered an exception\n"
CANCEL = "slurmstepd-node3: error: *** JOB 6 ON node3 CANCELLED AT 2025-12-25T06:21:51 ***\n"


def read(project):
    return read_dora_job(Registry(DoraConfig(dir=project.outputs)), SIG)


def sent(project, job_id="1", follow_ups=()):
    record = {"job_id": job_id, "array_job_ids": [job_id], "dependent_job_ids": list(follow_ups)}
    project.write(f"outputs/xps/{SIG}/job.pkl", "")
    return project.write(f"outputs/xps/{SIG}/job.json", json.dumps(record))


@pytest.mark.parametrize(
    ("logs", "state"),
    [
        ({"1_0": START + SUCCESS, "1_1": START + SUCCESS}, "COMPLETED"),
        ({"1_0": START + SUCCESS, "1_1": START + CRASH}, "FAILED"),
        ({"1_0": START + SUCCESS, "1_1": START}, None),
        ({"1_0": START + CRASH, "2_0": START + SUCCESS}, "COMPLETED"),
        ({"1_0": START + CANCEL}, "CANCELLED"),
        ({"1_0": START + CANCEL + START}, None),
        ({"1_0": START + CANCEL.replace(" ***\n", " DUE TO PREEMPTION ***\n")}, None),
        (
            {"1_0": INFO + "Job not requeued because: timed-out too many times.\n" + CRASH},
            "TIMEOUT",
        ),
        ({}, None),
    ],
)
def test_logs_say_how_the_last_start_of_the_last_job_ended(project, logs, state):
    sent(project, follow_ups=["2", "3"])
    for name, text in logs.items():
        project.write(f"outputs/xps/{SIG}/submitit/{name}_log.out", text)
    assert dora_end_state(Registry(DoraConfig(dir=project.outputs)), read(project)) == state


def test_array_member_of_a_registry_that_was_moved_keeps_its_name_and_log(project):
    sent(project, "7_1").with_name("latest").symlink_to("/old/outputs/arrays/proj_array_f415a5c5")
    job = read(project)
    assert job.names == ["proj_array_f415a5c5"]
    assert job.log == "arrays/proj_array_f415a5c5/7_1_{rank}_log.out"


def test_without_a_usable_job_json_the_newest_link_gives_the_id(project):
    sent(project, "--user=someone")
    with pytest.raises(DamagedFile, match="gives its id"):
        read(project)
    (project.outputs / "by_id").mkdir()
    for when, (job_id, sig) in enumerate([("900", SIG), ("12", SIG), ("13", "b39fb6aa")]):
        (link := project.outputs / "by_id" / job_id).symlink_to(f"/old/outputs/xps/{sig}")
        os.utime(link, (when, when), follow_symlinks=False)
    assert (read(project).ids, read(project).names) == (["12"], [f"*_{SIG}"])


def test_job_json_that_the_program_wrote_is_no_job(project):
    project.write(f"outputs/xps/{SIG}/job.json", '{"job_id": "5"}')
    assert read(project) is None
