"""Plants bugs in the protocol, one at a time, and fails unless the simulator finds each.

It compiles a changed copy of one part, and links that ahead of the libraries of rpc_tests.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/release"

# For each bug: the file, a piece of its text, and what replaces that.
BUGS = {
    "a message is not sent again after a reset": (
        "rpc/link/link_manager.cc",
        "packet.control.sequence() > control.received()",
        "packet.control.sequence() > control.received() + (control.open().resume() ? 1 : 0)",
    ),
    "a push whose reply is lost is sent again as a new one": (
        "rpc/link/link_manager.cc",
        "peer.last_error.clear();",
        """if (!peer.unconfirmed.empty() && peer.sent == control.received()) {
             const Packet last = peer.unconfirmed.back();
             if (last.message && last.message->header.request().has_exchange()) enqueue(peer, last);
           }""",
    ),
    "a silent peer is never given up": (
        "rpc/link/link_manager.cc",
        "peer.opened && silence > peer.dead",
        "false",
    ),
    "a wait has no time limit": ("rpc/client/session.cc", "idle >= limits.timeout", "false"),
    "a pserver keeps the job's error to itself": (
        "rpc/server/pserver.cc",
        "members_.send_to_all(failure_message(failure));",
        "{}",
    ),
    "a trainer that restarts at once is refused": (
        "rpc/server/pserver.cc",
        "network_->now() < held.since + patience",
        "false",
    ),
    "a push that max_lead holds back is applied again": (
        "rpc/server/served_plan.cc",
        "member.exchange() != nullptr && !member.applied_at",
        "member.exchange() != nullptr",
    ),
    "a step or a joint call does not wait for a late trainer": (
        "rpc/server/served_plan.cc",
        "= member.counts() && !member.request && !member.idle;",
        "= member.state == State::kActive && !member.request && !member.idle;",
    ),
    "sync trainers halt at different steps": (
        "rpc/server/served_plan.cc",
        "if (!sync_) progress.set_halt(halt_);",
        "progress.set_halt(halt_);",
    ),
    "a dead trainer's share is not taken over": (
        "rpc/cluster/pass_ledger.cc",
        "std::ranges::all_of(deal.shares()",
        "std::ranges::any_of(deal.shares()",
    ),
    "a joint call is not led again when its leader is lost": (
        "rpc/client/plan_client.cc",
        "std::move(outcome))[leader];",
        'std::move(outcome))[leader]; if (outcome.empty()) fail("trainer {} is lost", leader);',
    ),
    "a plan goes on while its checkpoint is written": (
        "rpc/server/file_work.cc",
        "  if (!work_) return false;\n",
        "  if (!work_ || (event.message && event.message->header.has_request())) return false;\n",
    ),
    "a position counts the batches read ahead": (
        "engine/train/step_loop.cc",
        "queued_->after.push_back(slot.after[part]);",
        "queued_->after.push_back(cursor_->positions()[part]);",
    ),
    "no fencing: a process takes the view that it proposes": (
        "rpc/copies/view_changes.cc",
        "  bool is_proposed = false;\n",
        """wire::View own = view_;
           own.set_number(view_.number() + 1);
           if (change(own)) {
             start_copies(own);
             propose_view(own);
             adopt(own);
             return true;
           }
           bool is_proposed = false;""",
    ),
    "a reply leaves before the backup has its record": (
        "rpc/copies/primary.cc",
        "if (follower.awaited_from || follower.acked < follower.last_read_of_files)",
        "if (false)",
    ),
    "a new primary applies a repeated push": (
        "rpc/copies/primary.cc",
        "channels_.is_next(input.client, route)",
        "true",
    ),
    "a joining copy lacks the rows of its tables": (
        "rpc/copies/copy.cc",
        "take_rows(*tables_.at(log.rows()), piece.values);",
        "",
    ),
    "a step that a dead trainer left half applied stays so": (
        "rpc/client/regroup.cc",
        "if (fewest == step.number()) continue;",
        "continue;",
    ),
    "a dead trainer's push is made again from newer values": (
        "rpc/server/answers.cc",
        "if (asked.round() != round) continue;",
        "if (asked.round() != round || round == 0) continue;",
    ),
    "a dead sync trainer's share is dealt out anew": (
        "rpc/server/barriers.cc",
        "sync_ ? lost.end() : lost.begin()",
        "lost.begin()",
    ),
}


def build_with(name, right, wrong, scratch):
    text = (ROOT / name).read_text()
    assert text.count(right) == 1
    (scratch / "bug.cc").write_text(text.replace(right, wrong))

    # The file is compiled by itself, or together with the others of its part.
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    units = {f'#include "{e["file"]}"': e for e in entries if e["file"] == str(ROOT / name)}
    units = units or {Path(e["file"]).read_text(): e for e in entries if "/Unity/" in e["file"]}
    ((unit, entry),) = [item for item in units.items() if f'"{ROOT / name}"' in item[0]]
    source, compiled, binary = scratch / "unit.cc", scratch / "unit.o", scratch / "rpc_tests"
    source.write_text(unit.replace(str(ROOT / name), "bug.cc"))
    command = shlex.split(entry["command"])
    flags = command[: command.index("-o")]
    subprocess.run([*flags, "-O0", "-w", "-c", source, "-o", compiled], cwd=BUILD, check=True)

    commands = subprocess.check_output(["ninja", "-t", "commands", "rpc_tests"], cwd=BUILD)
    link = shlex.split(commands.decode().splitlines()[-1].split("&&")[1])
    output = link.index("-o")
    link[output : output + 2] = [str(compiled), "-o", str(binary)]
    subprocess.run(link, cwd=BUILD, check=True)
    return binary


def simulate(binary, seeds):
    options = ["--gtest_filter=Simulator.FindsEveryPromiseKept", "--gtest_throw_on_failure"]
    variables = os.environ | {"CLEAVE_SEEDS": seeds}
    return subprocess.run([binary, *options], env=variables, capture_output=True, text=True)


@pytest.mark.large
@pytest.mark.timeout(600)
@pytest.mark.parametrize("bug", BUGS)
def test_the_simulator_finds_the_bug(bug, tmp_path):
    binary = build_with(*BUGS[bug], tmp_path)
    output = simulate(binary, "0-9999").stdout
    found = re.search(r"CLEAVE_SEEDS=(\d+) replays this.*", output)
    assert found, output
    print(found[0])
    assert simulate(BUILD / "tests/rpc_tests", found[1]).returncode == 0, "it fails with no bug"
