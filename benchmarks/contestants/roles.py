"""Runs the trainers and pservers of a peer as processes on loopback."""

import contextlib
import multiprocessing
import multiprocessing.connection
import socket
import sys

import workload


def run(description, pserver, trainer):
    """Calls pserver(args, index, addresses) and trainer(args, index, addresses, barrier)."""
    parser = workload.argument_parser(description)
    parser.add_argument("--processes", type=int, default=1, help="of each role")
    parser.add_argument("--threads", type=int, help="of each process (default: the peer's own)")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:

        def free_address():
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            return f"127.0.0.1:{listener.getsockname()[1]}"

        addresses = {
            role: [free_address() for _ in range(args.processes)] for role in ("ps", "worker")
        }
    barrier = multiprocessing.Barrier(args.processes)
    running = []
    for index in range(args.processes):
        common = (args, index, addresses)
        multiprocessing.Process(target=pserver, args=common, daemon=True).start()
        running.append(
            multiprocessing.Process(target=trainer, args=(*common, barrier.wait), daemon=True)
        )
        running[-1].start()
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running])
        if any(process.exitcode for process in running):
            sys.exit("a trainer failed")
        running = [process for process in running if process.exitcode is None]
    for process in multiprocessing.active_children():
        process.kill()
