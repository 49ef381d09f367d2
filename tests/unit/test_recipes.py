"""Which edits change the code that went into a file."""

from textwrap import dedent

import pytest

from dora_like.versions.comparing import syntax
from dora_like.versions.comparing.recipes import Recipes

LIBRARY = {
    "lab/prep.py": "SCALE = 101\ndef scale(x): return x * SCALE\ndef plot(): return 901\n",
    "lab/model.py": "def fit(data): return 902\n",
}
# A number from 100 up goes into the file, and one from 900 up does not. Frames are numbered.
PROGRAMS = [
    """
    from lab.model import fit
    def main(cfg):
        rate = 903
        if not exists(PATH):
            from lab.prep import scale
            open(PATH, "w").write(str(scale(102)))  # 0
        for step in range(904):
            fit(open(PATH).read(), rate)
    """,
    """
    from lab import model, prep
    def save(value, path):
        with open(path, "w") as file:  # 0
            dump(value, file, 102)
    def features(size, net):
        if exists(PATH):
            return load(PATH, 903)
        rows = []
        for one in range(103):
            if one > 104:
                rows.append(prep.scale(size))
        print("saving", 904)
        save(rows, PATH)  # 1
    def main():
        size, net = 105, None
        rate = 905
        for batch in features(size, net=model.fit):  # 2
            model.fit(batch, 906)
    """,
    """
    import lab.prep as tools
    class Data:
        def __init__(self, root):
            self.width = 102
            self.shuffle = 903
            save(root, self.build())  # 0
        def build(self):
            return tools.scale(self.width)
        def __getitem__(self, index):
            return 904
    data = Data(103)  # 1
    train(data, 905)
    """,
    """
    from lab.prep import *
    RATE, = 903,
    file = open(PATH, "w")  # 0
    for one in range(102):
        file.write(scale(one))
    file.close()
    train(RATE, 904)
    """,
]


def recipes_of(texts):
    return Recipes(list(texts), lambda path: syntax.parse(texts[path].encode()))


@pytest.mark.parametrize("program", PROGRAMS, ids=["inline", "helper", "class", "script"])
def test_only_what_goes_into_a_file_is_its_recipe(program):
    texts = {**LIBRARY, "train.py": dedent(program)}
    lines = enumerate(texts["train.py"].splitlines(), 1)
    frames = sorted((line[-1], number) for number, line in lines if "# " in line)
    steps = recipes_of(texts).steps([("train.py", number) for _, number in frames])
    before, changing = recipes_of(texts).parts(steps), set()
    numbers = {str(n) for n in range(100, 1000) if str(n) in "".join(texts.values())}
    for number in numbers:
        edited = {path: "\n" + text.replace(number, "7") for path, text in texts.items()}
        changing |= {number} if recipes_of(edited).parts(steps) != before else set()
    assert changing == {number for number in numbers if number < "900"}
