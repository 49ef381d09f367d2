"""The entry point: the arguments, and a training loop that can be interrupted and resumed."""

import argparse
import time

from dora_like import argparse_main, distrib, get_xp

parser = argparse.ArgumentParser(description="Fit a small network to generated data.")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=0.03)
parser.add_argument("--width", type=int, default=32, help="units in each hidden layer")
parser.add_argument("--batch_size", type=int, default=64, help="over all ranks")
parser.add_argument("--momentum", type=float, default=0.9)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--pause", type=float, default=0, help="seconds to wait after each epoch")


@argparse_main(parser, exclude=["pause"])  # It changes no result, so it names no new XP.
def main() -> None:
    # Imported here, so that `xp grid` can read the arguments without waiting for torch.
    from .solver import Solver

    xp = get_xp()
    args = xp.cfg
    distrib.init()
    solver = Solver(args)
    xp.checkpoints.keep(last=2, best=1, metric="valid.loss")
    if state := xp.checkpoints.load_latest():
        solver.load_state_dict(state)
        print(f"Resuming after epoch {solver.epoch}.", flush=True)

    while solver.epoch < args.epochs:
        metrics = {"train": solver.train_one_epoch(), "valid": solver.validate()}
        print(f"Epoch {solver.epoch}: valid loss {metrics['valid']['loss']:.4f}", flush=True)
        xp.link.push_metrics(metrics)
        xp.checkpoints.save(solver.state_dict(), metrics)
        time.sleep(args.pause)
        if solver.epoch < args.epochs and xp.should_stop():
            return


if __name__ == "__main__":
    main()
