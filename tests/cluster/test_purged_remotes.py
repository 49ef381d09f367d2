"""A pulled copy may be the only one left, so no pull deletes from it."""

from laptop import Laptop


def test_a_pull_keeps_what_a_purge_deleted_and_what_a_new_run_replaced(tmp_path, cluster):
    laptop = Laptop(tmp_path / "project", cluster)
    laptop.train().grid("launcher(seed=1)\nlauncher(seed=2)")
    whole, part = (row["sig"] for row in laptop.on_json("grid", "g", "-i", "0.02"))
    laptop.on("tag", whole, "paper")
    laptop.xp("pull", "big", "--checkpoints")
    before, copy = laptop.json("ls", "g"), laptop.outputs / "remotes/big"
    assert [row["steps"] for row in before] == [2, 2]

    registry = laptop.there / "outputs"
    kept = registry / f"xps/{part}/.xp"
    for path in list(registry.rglob("*")):
        if (path.is_symlink() or path.is_file()) and kept not in path.parents:
            path.unlink()
    assert "The work of 2 XPs" in laptop.xp("pull", "big").stderr
    assert laptop.json("ls", "g") == before

    laptop.write("proj/train.py", (laptop.root / "proj/train.py").read_text().replace("1 /", "2 /"))
    laptop.on("run", "--", "--seed=1")
    laptop.xp("pull", "big")
    [earlier] = copy.glob(f"xps/{whole}/earlier-*")
    assert '"loss": 0.6' in (earlier / "history.jsonl").read_text() and (earlier / "step").exists()
    [row] = laptop.json("ls", whole)
    assert (row["metrics"], row["tags"]) == ({"train.loss": 1.1}, ["paper"])
    assert not (copy / f"xps/{whole}/step").exists()
