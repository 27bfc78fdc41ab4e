"""Plants bugs in the protocol, one at a time, and fails unless the simulator finds each.

usage: python tests/rpc/plant_bugs.py BUILD_FOLDER [WORDS_OF_A_BUG...]
It changes copies of the sources, and links them ahead of the libraries of a built rpc_tests.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# For each bug: the file, a piece of its text, and what replaces that.
BUGS = {
    "a message is not sent again after a reset": (
        "rpc/protocol/switchboard.cc",
        "packet.control.sequence() > control.received()",
        "packet.control.sequence() > control.received() + (control.open().resume() ? 1 : 0)",
    ),
    "a push whose reply is lost is sent again as a new one": (
        "rpc/protocol/switchboard.cc",
        "peer.last_error.clear();",
        """if (!peer.unconfirmed.empty() && peer.sent == control.received()) {
             const Packet last = peer.unconfirmed.back();
             if (last.message && last.message->header.request().has_exchange()) enqueue(peer, last);
           }""",
    ),
    "a silent peer is never given up": (
        "rpc/protocol/switchboard.cc",
        "peer.opened && silence > peer.dead",
        "false",
    ),
    "a wait has no time limit": ("rpc/protocol/session.cc", "idle >= limits.timeout", "false"),
    "a pserver keeps the job's error to itself": (
        "rpc/protocol/host.cc",
        "seats_.send_to_all(failure_message(failure));",
        "{}",
    ),
    "a trainer that restarts at once is refused": (
        "rpc/protocol/host.cc",
        "network_->now() < held.since + patience",
        "false",
    ),
    "a push that max_lead holds back is applied again": (
        "rpc/protocol/served_plan.cc",
        "member.exchange() != nullptr && !member.applied_at",
        "member.exchange() != nullptr",
    ),
    "a step or a joint call does not wait for a late trainer": (
        "rpc/protocol/served_plan.cc",
        "return member.counts() && !member.request;",
        "return member.state == State::kActive && !member.request;",
    ),
    "sync trainers halt at different steps": (
        "rpc/protocol/served_plan.cc",
        "if (!sync_) progress.set_halt(halt_);",
        "progress.set_halt(halt_);",
    ),
    "a dead trainer's share is not taken over": (
        "rpc/protocol/pass_ledger.cc",
        "std::ranges::all_of(deal.shares()",
        "std::ranges::any_of(deal.shares()",
    ),
    "a joint call is not led again when its leader is lost": (
        "rpc/protocol/plan_client.cc",
        "std::move(outcome))[leader];",
        'std::move(outcome))[leader]; if (outcome.empty()) fail("trainer {} is lost", leader);',
    ),
    "a position counts the batches read ahead": (
        "engine/train/step_loop.cc",
        "position_ = slot.after;",
        "position_ = cursor_->position();",
    ),
}


def build_with(bug: tuple[str, str, str], build: Path, scratch: Path) -> Path:
    name, right, wrong = bug
    text = (ROOT / name).read_text()
    if text.count(right) != 1:
        sys.exit(f"{name} no longer has exactly one '{right}'")
    source, compiled, binary = scratch / "bug.cc", scratch / "bug.o", scratch / "rpc_tests"
    source.write_text(text.replace(right, wrong))

    entries = json.loads((build / "compile_commands.json").read_text())
    command = shlex.split(next(e["command"] for e in entries if e["file"].endswith("/" + name)))
    flags = command[: command.index("-o")]
    subprocess.run([*flags, "-O0", "-w", "-c", source, "-o", compiled], cwd=build, check=True)

    commands = subprocess.check_output(["ninja", "-t", "commands", "rpc_tests"], cwd=build)
    link = shlex.split(commands.decode().splitlines()[-1].split("&&")[1])
    output = link.index("-o")
    link[output : output + 2] = [str(compiled), "-o", str(binary)]
    subprocess.run(link, cwd=build, check=True)
    return binary


def first_violation(binary: Path) -> str | None:
    options = ["--gtest_filter=Simulator.FindsEveryPromiseKept", "--gtest_throw_on_failure"]
    seeds = os.environ | {"CLEAVE_SEEDS": "0-9999"}
    run = subprocess.run(
        [binary, *options], env=seeds, capture_output=True, text=True, timeout=3600
    )
    found = re.search(r"CLEAVE_SEEDS=(\d+) replays this: (.*)", run.stdout)
    return f"seed {found[1]}: {found[2]}" if found else None


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    build, words = Path(sys.argv[1]).resolve(), " ".join(sys.argv[2:])
    chosen = [what for what in BUGS if words in what]
    if not chosen:
        sys.exit(f"no bug has the words '{words}'")
    missed = 0
    for what in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            violation = first_violation(build_with(BUGS[what], build, Path(scratch)))
        print(f"{what}\n    {violation or 'NOT FOUND'}", flush=True)
        missed += violation is None
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
