"""The same tasks through each other tool: `python peers.py TOOL COUNT`, in a project's folder."""

import subprocess
import sys

JOB = ["--cpus-per-task=16", "--mem=8G", "--output=peer.log"]


def run_task():
    import task

    task.work()


def with_submitit(count, partition="main"):
    import submitit

    executor = submitit.SlurmExecutor("submitit")
    executor.update_parameters(
        partition=partition, time=10, mem="1G", array_parallelism=16, wckey=None
    )
    with executor.batch():
        for _ in range(count):
            executor.submit(run_task)


def with_exca(count, partition="main"):
    import exca
    import pydantic

    class Task(pydantic.BaseModel):
        number: int = 0
        infra: exca.TaskInfra = exca.TaskInfra()

        @infra.apply
        def run(self):
            run_task()

    settings = {"folder": "exca", "cluster": "slurm", "slurm_partition": partition, "mem_gb": 1}
    with Task(infra=settings).infra.job_array(max_workers=16) as tasks:
        tasks += [Task(number=number, infra=settings) for number in range(count)]


def with_xargs(count):
    line = f"seq {count} | xargs -P 16 -n 1 {sys.executable} task.py"
    subprocess.run(["sbatch", *JOB, "--wrap", line], check=True)


def with_hyperqueue(count):
    line = f"{sys.executable} {__file__} inside_hyperqueue {count}"
    subprocess.run(["sbatch", *JOB, "--wrap", line], check=True)


def inside_hyperqueue(count):
    """Its server and its worker are both in the job."""
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(worker_config=WorkerConfig(cores=16)) as cluster:
        job = Job()
        for _ in range(count):
            job.program([sys.executable, "task.py"])
        client = cluster.client()
        client.wait_for_jobs([client.submit(job)])


if __name__ == "__main__":
    sys.path.insert(0, "")
    globals()[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
