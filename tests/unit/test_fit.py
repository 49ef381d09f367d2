import pytest
from hypothesis import given
from hypothesis import strategies as st

from dora_like import SlurmConfig, XPError
from dora_like.backends.protocol import DoesNotFit, Shape
from dora_like.backends.slurm.fit import fit, read_nodes

SITE = read_nodes("""
Welcome to cluster 7|please be kind
main*|3|32|256000|gpu:a100:2|2-00:00:00|ib,ampere
big|1|96|512000|gpu:v100:8(S:0-1)|2-00:00:00|volta
small|4|8|32000|gpu:4|1:00:00|(null)
cpu|1|16|64000|(null)|4:00:00|(null)
mixed|3|32|256000|gpu:a100:2|infinite|ampere
mixed|1|96|512000|gpu:v100:8|infinite|volta
""")


def fitted(**values):
    return fit(SlurmConfig().updated(values), SITE)


@pytest.mark.parametrize(
    "values, shape",
    [
        ({"gpus": 4}, Shape(2, 2, 2, 10, 81920, 1200)),
        ({"gpus": 3}, Shape(3, 1, 1, 10, 40960, 1200)),
        ({"gpus": 4, "partition": "big"}, Shape(1, 4, 4, 10, 163840, 1200)),
        ({"gpus": 4, "partition": "main,big"}, Shape(1, 4, 4, 10, 163840, 1200)),
        ({"gpus": 2, "placement": "spread"}, Shape(2, 1, 1, 10, 40960, 1200)),
        ({"gpus": 2, "gpus_per_node": 1}, Shape(2, 1, 1, 10, 40960, 1200)),
        ({"gpus": 4, "one_task_per_node": True}, Shape(2, 2, 1, 20, 81920, 1200)),
        ({"gpus": 4, "partition": "mixed", "gpu_type": "a100"}, Shape(2, 2, 2, 10, 81920, 1200)),
        (
            {"gpus": 4, "partition": "mixed", "constraint": "ampere"},
            Shape(2, 2, 2, 10, 81920, 1200),
        ),
        ({"gpus": 2, "partition": "small"}, Shape(1, 2, 2, 2, 15200, 60)),
        ({"gpus": 0, "partition": "cpu"}, Shape(1, 0, 1, 10, 40960, 240)),
        ({"mem_per_gpu": 0, "time": None, "cpus_per_gpu": None}, Shape(1, 1, 1)),
        ({"gpus": 2, "cpus_per_task": 3, "mem_per_gpu": 0.5}, Shape(1, 2, 2, 3, 1024, 1200)),
    ],
)
def test_gpus_become_a_shape(values, shape):
    assert fitted(**values) == shape


@pytest.mark.parametrize(
    "values, message",
    [
        (
            {"gpus": 5},
            "5 GPUs do not fit partition main (3 nodes of 2 a100).\n"
            "It can give 1, 2, 3, 4 or 6. Partition big (1 node of 8 v100) can give 5.",
        ),
        ({"partition": "small", "mem_per_gpu": 40}, "at most 31 GB would fit"),
        ({"partition": "small", "time": 1200}, "the limit is 60 minutes"),
        ({"partition": "small", "gpus": 16, "cpus_per_gpu": 10}, "at most 2 would fit"),
        ({"partition": "mian"}, "Did you mean main?"),
        ({"partition": "cpu"}, "1 GPU does not fit partition cpu (1 node with no GPU)"),
        ({"partition": "cpu"}, "A CPU job has gpus=0"),
        ({"gpu_type": "v100"}, "Partition big"),
        ({"constraint": "volta"}, "no node of partition main"),
        ({"gpus": 3, "gpus_per_node": 2}, "not a multiple"),
    ],
)
def test_a_value_that_was_set_is_refused_not_changed(values, message):
    with pytest.raises(XPError) as caught:
        fitted(**values)
    assert message in str(caught.value)


@given(st.integers(1, 20), st.sampled_from(["main", "big", "small"]), st.booleans())
def test_the_defaults_always_fit_on_the_fewest_nodes(gpus, partition, one_task):
    [nodes] = [nodes for nodes in SITE if nodes.partition == partition]
    most = sum(nodes.gpus.values())
    counts = [n for n in range(1, nodes.count + 1) if gpus % n == 0 and gpus // n <= most]
    if not counts:
        with pytest.raises(DoesNotFit):
            fitted(gpus=gpus, partition=partition)
        return
    shape = fitted(gpus=gpus, partition=partition, one_task_per_node=one_task)
    assert (shape.nodes, shape.nodes * shape.gpus_per_node) == (counts[0], gpus)
    assert shape.cpus_per_task * shape.tasks_per_node <= nodes.cpus
    assert shape.megabytes_per_node <= nodes.megabytes and shape.minutes <= nodes.minutes
