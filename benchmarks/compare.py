"""Alternates Cleave with its peers, and prints medians, spreads and ratios."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tabulate import tabulate

import cleave
from cleave._launcher.process import ProcessGroup
from cleave.cli._arguments import whole_number
from contestants import workload as w
from targets import CONTESTANTS, MEANS, ONLY_IF_NAMED, TARGETS, WORKLOADS

HERE = Path(__file__).resolve().parent
SIZES = ["1x1", "2x2"]
RUN_SECONDS = 600
# A run has learnt if it closes this part of the gap from the click rate's loss to the best loss.
LEAST_LEARNT = 0.75


@dataclass
class Entry:
    """One contestant at one setting, on one workload."""

    workload: str
    name: str
    setting: str
    values: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    learnt: bool = True
    failure: str | None = None

    @property
    def label(self):
        return f"{self.name} {self.setting}".strip()

    @property
    def median(self):
        return statistics.median(self.values) if self.values and not self.failure else None


def parse_arguments():
    groups = list(dict.fromkeys(target.group for target in TARGETS))
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    add = parser.add_argument
    add(
        "--targets",
        nargs="+",
        choices=groups,
        help=f"(default: all but {', '.join(ONLY_IF_NAMED)})",
    )
    add("--contestants", nargs="+", choices=CONTESTANTS, help="run these instead of whole targets")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--rounds", type=whole_number(1), default=5, help="(default: 5)")
    add(
        "--steps",
        type=whole_number(1),
        default=w.TIMED_STEPS,
        help="timed, per trainer (default: 200)",
    )
    add("--json", type=Path, metavar="FILE", help="(default: benchmarks.json in the build folder)")
    add("--build", type=Path, default=HERE.parent / "build/release", metavar="DIR")
    add(
        "--environments",
        type=Path,
        default=HERE.parent / "build/peers",
        metavar="DIR",
        help="where the peers are installed, in a subfolder for each file of environments/",
    )
    return parser.parse_args()


def choose_entries(args):
    if args.contestants and not args.targets:
        pairs = [(workload, name) for workload in WORKLOADS for name in args.contestants]
    else:
        groups = args.targets or {each.group for each in TARGETS} - set(ONLY_IF_NAMED)
        chosen = [each for each in TARGETS if each.group in groups]
        pairs = [(each.workload, name) for each in chosen for name in (each.ours, each.theirs)]
        pairs += [(workload, name) for workload in WORKLOADS for name in args.contestants or ()]
    other_sizes = tuple(set(SIZES) - set(args.sizes))
    return [
        Entry(workload, name, setting)
        for workload in args.workloads
        for name, contestant in CONTESTANTS.items()
        if workload in contestant.workloads
        for setting in contestant.settings
        if (workload, name) in pairs and not setting.startswith(other_sizes)
    ]


def install(name, folder):
    """Makes sure that the environment holds its packages, and returns their versions."""
    python, requirements = folder / "bin/python", HERE / "environments" / f"{name}.txt"
    if not python.exists():
        say(f"installing {name} into {folder}")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [python, "-m", "pip", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "-q", "-r", requirements], check=True)
    wanted = {normal(name) for name in re.findall(r"^[\w-]+", requirements.read_text(), re.M)}
    listed = json.loads(subprocess.check_output([*pip, "list", "--format=json"]))
    return {each["name"]: each["version"] for each in listed if normal(each["name"]) in wanted}


def normal(package):
    return package.lower().replace("_", "-")


def command_of(entry, args, data):
    contestant = CONTESTANTS[entry.name]
    environment = contestant.environment
    python = args.environments / environment / "bin/python" if environment else sys.executable
    script = HERE / "contestants" / contestant.script
    command = [python, script, data, entry.workload, *contestant.settings[entry.setting]]
    if contestant.binary:
        command.append(args.build / "benchmarks" / contestant.binary)
    if contestant.launched:
        trainers, *pservers = re.findall(r"\d+", entry.setting)
        placement = ["--pservers", *pservers] if pservers else ["--colocate"]
        launch = ["launch", "--trainers", trainers, *placement, "--"]
        command = [sys.executable, "-m", "cleave", *launch, *command]
    return command


def run_once(entry, command, worst_loss):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("CLEAVE_")}
    environment["PYTHONPATH"] = str(Path(cleave.__file__).parents[1])  # for a peer's Python too
    environment |= CONTESTANTS[entry.name].variables
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with ProcessGroup() as group:
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment, process_group=group.id
            )
            try:
                ending = f"exit status {process.wait(RUN_SECONDS)}"
            except subprocess.TimeoutExpired:
                ending = f"no end in {RUN_SECONDS} s"
        log.seek(0)
        output = log.read()
    results = [json.loads(text) for text in re.findall(r"result (\{.*?\})", output)]
    if process.returncode != 0 or not results:
        say(output[-3000:])
        entry.failure = ending
        return

    def column(key):
        return [result[key] for result in results if key in result]

    if column("value"):
        entry.values += column("value")
        return
    entry.values.append(sum(column("samples")) / (max(column("end")) - min(column("start"))))
    entry.losses += column("loss")
    entry.learnt = all(loss <= worst_loss for loss in entry.losses)


def judge(entries):
    """The ratio of each target whose contestants have a figure."""

    def best(workload, name):
        fit = [e for e in entries if (e.workload, e.name) == (workload, name) and e.median]
        return max(fit, key=lambda entry: entry.median, default=None)

    verdicts = []
    for target in TARGETS:
        ours, theirs = best(target.workload, target.ours), best(target.workload, target.theirs)
        if ours is None or (target.theirs and theirs is None):
            continue
        ratio = ours.median / (theirs.median if theirs else 1)
        divisors = theirs.values if theirs else [1] * len(ours.values)
        by_round = [a / b for a, b in zip(ours.values, divisors, strict=True)]
        at_least = CONTESTANTS[target.ours].unit.endswith("/s")
        reached = target.bound and (ratio >= target.bound if at_least else ratio <= target.bound)
        # A setting that failed might have been the peer's best.
        fair = not any(
            e.failure for e in entries if (e.workload, e.name) == (target.workload, target.theirs)
        )
        verdicts.append(
            {
                "group": target.group,
                "workload": target.workload,
                "ours": ours.label,
                "theirs": theirs and theirs.label,
                "ratio": ratio,
                "by_round": by_round,
                "sound": ours.learnt and fair,
                "at_least" if at_least else "at_most": target.bound,
                "met": reached and ours.learnt and fair,
            }
        )
    return verdicts + list(judge_means(verdicts))


def judge_means(verdicts: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The geometric mean of each group that has one, and a ratio for all its targets."""
    for group, bound in MEANS.items():
        targets = [target for target in TARGETS if target.group == group]
        parts = [verdict for verdict in verdicts if verdict["group"] == group]
        if len(parts) < len(targets):
            continue
        ratio = statistics.geometric_mean(part["ratio"] for part in parts)
        rounds = zip(*(part["by_round"] for part in parts), strict=True)
        sound = all(part["sound"] for part in parts)
        yield {
            "group": group,
            "workload": "geometric mean",
            "ours": targets[0].ours,
            "theirs": targets[0].theirs,
            "ratio": ratio,
            "by_round": list(map(statistics.geometric_mean, rounds)),
            "sound": sound,
            "at_least": bound,
            "met": bound and ratio >= bound and sound,
        }


def print_tables(entries, verdicts):
    def figure(value):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3f}"

    def entry_row(entry):
        if entry.failure:
            return [entry.workload, entry.label, "", "", "", entry.failure]
        spread = f"{figure(min(entry.values))} to {figure(max(entry.values))}"
        loss = f"{statistics.median(entry.losses):.4f}" if entry.losses else ""
        loss += "" if entry.learnt else " DID NOT LEARN"
        unit = CONTESTANTS[entry.name].unit
        return [entry.workload, entry.label, figure(entry.median), spread, unit, loss]

    def verdict_row(verdict):
        sign, key = (">=", "at_least") if "at_least" in verdict else ("<=", "at_most")
        return [
            verdict["workload"],
            " / ".join(filter(None, [verdict["ours"], verdict["theirs"]])),
            f"{verdict['ratio']:.3f}",
            f"{min(verdict['by_round']):.3f} to {max(verdict['by_round']):.3f}",
            f"{sign} {verdict[key]}" if verdict[key] else "",
            {True: "met", False: "MISSED", None: ""}[verdict["met"]],
        ]

    for rows, headers in (
        (map(entry_row, entries), ["Workload", "Contestant", "Median", "Range", "Unit", "Loss"]),
        (map(verdict_row, verdicts), ["Workload", "Ratio of", "Medians", "By round", "Target", ""]),
    ):
        print(tabulate(list(rows), headers, "github", disable_numparse=True), end="\n\n")


def describe_machine():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}"


def say(text):
    print(text, file=sys.stderr, flush=True)


def main():
    args = parse_arguments()
    entries = choose_entries(args)
    if not entries:
        sys.exit("these options leave nothing to run")
    contestants = [CONTESTANTS[entry.name] for entry in entries]
    versions = {"cleave": cleave.__version__}
    for name in sorted({each.environment for each in contestants} - {None}):
        versions[name] = install(name, args.environments / name)
    if binaries := sorted({each.binary for each in contestants} - {None}):
        build = ["cmake", "--build", args.build, "--target", *binaries]
        subprocess.run(build, stdout=sys.stderr, check=True)

    with tempfile.TemporaryDirectory() as data:
        trainers = [int(count) for e in entries for count in re.findall(r"(\d+)x", e.setting)]
        rate_loss, best_loss = w.write_arrays(Path(data), args.steps, max([2, *trainers]))
        worst_loss = rate_loss - LEAST_LEARNT * (rate_loss - best_loss)
        for number in range(1, args.rounds + 1):
            for entry in entries:
                if not entry.failure:
                    run_once(entry, command_of(entry, args, data), worst_loss)
                    outcome = entry.failure or f"{entry.values[-1]:.6g}"
                    say(f"round {number}: {entry.workload}, {entry.label}: {outcome}")

    verdicts = judge(entries)
    print_tables(entries, verdicts)
    print(f"{describe_machine()}; {args.rounds} rounds of {args.steps} steps.")
    print(f"Test loss of the click rate: {rate_loss:.4f}; the best possible: {best_loss:.4f}.")
    report = {
        "machine": describe_machine(),
        "versions": versions,
        "rounds": args.rounds,
        "steps": args.steps,
        "click_rate_loss": rate_loss,
        "best_loss": best_loss,
        "contestants": [
            asdict(entry) | {"median": entry.median, "unit": CONTESTANTS[entry.name].unit}
            for entry in entries
        ],
        "targets": verdicts,
    }
    path = args.json or args.build / "benchmarks.json"
    path.write_text(json.dumps(report, indent=2) + "\n")
    say(f"wrote {path}")
    names = {target.ours for target in TARGETS}
    ours = [entry for entry in entries if entry.name in names]
    sys.exit(any(entry.failure for entry in entries) or not all(entry.learnt for entry in ours))


if __name__ == "__main__":
    main()
