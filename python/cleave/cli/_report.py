"""What `cleave train` prints at its end."""

from typing import Any

from cleave._launcher import Losses
from cleave.cli._chorus import Chorus
from cleave.cli._watch import describe


class Report:
    def __init__(self, chorus: Chorus, losses: Losses) -> None:
        assert chorus.start is not None
        ends = list(chorus.ends.values())
        self._losses = losses
        # A replacement has seen only a part of the job.
        self._end = end = max(ends, key=lambda each: (each["steps"], each["seconds"]))
        self.result: dict[str, Any] = {
            "steps": end["steps"],
            "resumed_at_step": chorus.start["step"] or None,
            **{
                name: value for name, value in end.items() if name not in ("kind", "test", "recent")
            },
            "skipped_lines": _skipped_lines([each["skipped_lines"] for each in ends]),
            "skipped_batches": sum(each["skipped_batches"] for each in ends),
            "failovers": max(each["failovers"] for each in ends),
            "lost_trainers": sorted(losses.trainers),
            "test_loss": None,
            "test_auc": None,
            **{f"test_{name}": value for name, value in end["test"].items()},
            **{f"recent_{name}": value for name, value in end["recent"].items()},
        }

    def __str__(self) -> str:
        result, end = self.result, self._end

        def count(noun: str) -> str:
            return f"{result[f'{noun}s']:,} {noun}{'s' * (result[f'{noun}s'] != 1)}"

        lines = [f"trained on {count('sample')} in {count('step')}"]
        if result["seconds"]:
            lines[0] += f", at {result['samples_per_second']:,.0f} samples per second"
        if result["skipped_lines"]:
            lines.append(f"bad lines skipped: {result['skipped_lines']:,}")
        if result["skipped_batches"]:
            lines.append(f"batches skipped for a NaN or infinity: {result['skipped_batches']:,}")
        if result["failovers"]:
            lines.append(f"went on through {count('failover')}")
        for rank in result["lost_trainers"]:
            is_gone = rank in self._losses.for_good
            sequel = "the others took over its data" if is_gone else "another took its place"
            lines.append(f"trainer {rank} was lost, and {sequel}")
        if "best_epoch" in result:
            lines.append(f"kept the model of epoch {result['best_epoch']}")
        lines += [
            describe(end[kind], prefix=f"{kind} ") for kind in ("recent", "test") if end[kind]
        ]
        return "\n".join(lines)


def _skipped_lines(counts: list[dict[str, Any]]) -> int:
    known = [each["all"] for each in counts if each["all"] is not None]
    in_training = max(known) if known else sum(each["own"] for each in counts)
    return int(in_training + sum(each["test"] for each in counts))
