"""One of Cleave's trainers, alone or under `cleave launch`."""

import time

import cleave_model
import numpy as np
import workload as w

import cleave


def main():
    parser = w.argument_parser(__doc__)
    parser.add_argument("--mode", default="async")
    parser.add_argument("--overlap", action="store_true")
    parser.add_argument("--bfloat16-wire", action="store_true")
    parser.add_argument("--replicas", type=int, default=1, choices=[1, 2])
    parser.add_argument("--pservers", type=int, help="threads, in one process")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--joined", type=int, default=1, help="batches in one step")
    parser.add_argument("--from-text", action="store_true", help="read Criteo text while timed")
    args = parser.parse_args()
    program = cleave_model.program(args.workload)
    options = {
        name: getattr(args, name)
        for name in ("mode", "overlap", "replicas", "pservers", "bfloat16_wire", "device")
    }

    def from_text(names):
        line = "%d" + "\t%d" * w.DENSE + "\t%08x" * w.SLOTS
        paths = [w.text_file(args.folder, name, "tsv", line, as_counts) for name in names]
        return cleave.Schema.infer(paths, format="criteo").dataset(paths, batch_size=w.BATCH)

    def from_memory(names):
        joined = 1 if names == ["test"] else len(names) * args.joined
        return cleave_model.feeds(w.load_joined(args.folder, names), joined)

    with cleave.Trainer(program, **options) as trainer:
        if args.from_text:  # a data set shards itself
            read, places = from_text, range(trainer.world_size)
        else:
            read, places = from_memory, range(trainer.rank, trainer.rank + args.replicas)
        warm, timed = (read([f"{part}{i}" for i in places]) for part in ("warm", "timed"))
        test = read(["test"])
        trainer.train(warm)  # a joint call, which all trainers leave together
        start = time.monotonic()
        samples = trainer.train(timed).samples
        end = time.monotonic()
        loss = trainer.evaluate(test)["loss"]
        w.report(start=start, end=end)
        if trainer.rank == 0:  # these are of the whole job
            w.report(samples=samples, loss=loss)


def as_counts(dense):
    return np.expm1(6 * dense).astype(np.int64)


if __name__ == "__main__":
    main()
