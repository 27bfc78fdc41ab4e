"""A rank that sums PyTorch tensors in place, with Cleave or with Gloo, under `cleave launch`."""

import os
import time

import torch
import workload as w

# The tensors of one exchange, their floats, and the exchanges that are timed.
SIZES = {"large": (1, 16_000_000, 20), "small": (200, 1000, 20), "bucket": (1, 200_000, 100)}


def with_cleave():
    import cleave

    kv = cleave.KVStore("dist_sync")

    def exchange(tensors):
        if len(tensors) == 1:
            kv.allreduce(tensors[0], "large", out=tensors[0])
            return
        handles = [kv.allreduce_async(each, f"t{i}", out=each) for i, each in enumerate(tensors)]
        for handle in handles:
            handle.wait()

    return kv.rank, exchange


def with_gloo():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank, meeting = int(os.environ["CLEAVE_RANK"]), os.environ["CLEAVE_RENDEZVOUS"]
    torch.distributed.init_process_group("gloo", f"tcp://{meeting}", rank=rank, world_size=2)

    def exchange(tensors):
        for work in [torch.distributed.all_reduce(each, async_op=True) for each in tensors]:
            work.wait()

    return rank, exchange


def main():
    parser = w.argument_parser(__doc__)
    parser.add_argument("system", choices=["cleave", "gloo"])
    parser.add_argument("size", choices=SIZES)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rank, exchange = {"cleave": with_cleave, "gloo": with_gloo}[args.system]()
    count, floats, exchanges = SIZES[args.size]
    tensors = [torch.ones(floats) for _ in range(count)]
    warm_up = 3
    for number in range(warm_up + exchanges):
        if number == warm_up:
            start = time.monotonic()
        exchange(tensors)
    seconds = time.monotonic() - start
    assert all((each == 2.0 ** (warm_up + exchanges)).all() for each in tensors)
    if rank == 0:
        w.report(value=1000 * seconds / exchanges)
    if args.system == "gloo":  # whose threads can otherwise abort the exit
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
