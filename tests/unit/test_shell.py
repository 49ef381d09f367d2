"""The files that a command's shell scripts lead to."""

import os

import pytest

from dora_like.versions.recording import named

FILES = {
    "scripts/common.sh": ". ${ROOT:-.}/configs/base.sh\n",
    "scripts/tool": "#!/usr/bin/env bash\nsource vars\n",
    "scripts/vars": "",
    "configs/base.sh": "source $(dirname $0)/../scripts/common.sh\n",
    "configs/small.sh": "",
    "configs/large.sh": "",
    "configs/rates.txt": "",
    "other/train.py": "",
    "train.py": "",
}
COMMON = {"scripts/common.sh", "configs/base.sh"}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ('source "$(dirname "$0")/common.sh"', COMMON),
        ('. "$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"/common.sh', COMMON),
        ("cd `dirname $0`; bash common.sh", COMMON),
        ("BASE=$ROOT/configs/base.sh; source $BASE", COMMON),
        ("source ${BASE:-configs/large.sh}", {"configs/large.sh"}),
        ('source "configs/$1.sh"', {"configs/small.sh"}),
        (
            "for one in configs/*.sh; do . $one; done",
            {*COMMON, "configs/small.sh", "configs/large.sh"},
        ),
        ("$HERE/tool", {"scripts/tool", "scripts/vars"}),
        ("LR=$(cat $CONFIGS/rates.txt); python $ROOT/train.py", {"configs/rates.txt", "train.py"}),
        ("ls $1.txt $A/$B > $OUT/rates.txt --log_file $OUT/rates.txt # source common.sh", set()),
    ],
)
@pytest.mark.parametrize("is_inline", [False, True])
def test_a_word_stands_for_each_file_that_it_could_name(tmp_path, script, expected, is_inline):
    for name, text in {**FILES, "scripts/run.sh": script}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    words = ["bash", *(["-c", "bash scripts/run.sh"] if is_inline else ["scripts/run.sh"]), "small"]
    found = named.paths(named.in_command(words, str(tmp_path), str(tmp_path)), [str(tmp_path)])
    assert {os.path.relpath(path, tmp_path) for path in found} == {"scripts/run.sh", *expected}
