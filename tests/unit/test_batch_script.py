import sys

from harness import TESTS

from dora_like import DoraConfig, SlurmConfig
from dora_like.backends.protocol import JobRequest, Shape
from dora_like.backends.slurm.backend import SlurmBackend
from dora_like.registry.jobs import Job, Ticket


def test_the_script_is_the_recorded_one():
    slurm = SlurmConfig(
        gpus=4,
        gpu_type="a100",
        partition="main",
        comment="it's $late",
        setup=["module load cuda"],
        container_chdir=True,
        srun_args=["--container-image=my image"],
        additional_parameters={"mail_type": "FAIL", "exclusive": True, "mem-per-cpu": "1G"},
    ).checked()
    members = [{"sig": sig, "argv": [], "excluded": {}} for sig in "abc"]
    ticket = Ticket(
        token="0123456789abcdef", backend="slurm", user="u", host="h", cluster="c",
        main="proj.train:main", root="/home/u/proj", typed_in="/home/u/proj", members=members,
        dora=DoraConfig(dir="/shared/outputs").to_json(), slurm=slurm.asked(),
        name="proj_array_0123456789abcdef",
    )  # fmt: skip
    parent = Job("t", 1, "slurm", "u", "h", "c", 0, {}, ids=["7_1"])
    script = SlurmBackend().script(JobRequest(ticket, Shape(2, 2, 2, 10, 81920, 2), [parent]))
    recorded = (TESTS / "fixtures/batch_script.sh").read_text()
    assert script.replace(sys.executable, "python") == recorded
