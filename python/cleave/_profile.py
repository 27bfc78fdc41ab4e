"""Where the time of a training step goes."""

from dataclasses import dataclass

_SHOWN = 25


@dataclass(frozen=True)
class OpProfile:
    op: str
    output: str
    seconds: float  # of a step
    is_product: bool
    share_of_peak: float  # of `peak_flops` for a product, and otherwise of `peak_bytes`


@dataclass(frozen=True)
class Profile:
    """Times are those of one step, by the clock. Ops that ran side by side share theirs."""

    steps: int
    threads: int
    seconds: float
    pserver_seconds: float  # sending, and waiting for the pservers' answers
    peak_flops: float  # a second, on all the threads, with the data in cache
    peak_bytes: float
    ops: list[OpProfile]  # the slowest first

    def __str__(self) -> str:
        def row(seconds: float, what: str, peak: str = "") -> str:
            return f"{1e3 * seconds:9.3f} {seconds / self.seconds:6.1%} {peak:>13}  {what}"

        lines = [
            f"steps: {self.steps:,} of {1e3 * self.seconds:.3f} ms, threads: {self.threads}, "
            f"peak: {self.peak_flops / 1e9:.0f} GFLOP/s and {self.peak_bytes / 1e9:.0f} GB/s",
            f"{'ms':>9} {'share':>6} {'of the peak':>13}  op",
        ]
        shown = [op for op in self.ops[:_SHOWN] if op.seconds >= self.seconds / 1000]
        for op in shown:
            peak = f"{op.share_of_peak:.0%} {'FLOP/s' if op.is_product else '   B/s'}"
            lines.append(row(op.seconds, f"{op.output} = {op.op}" if op.output else op.op, peak))
        if rest := self.ops[len(shown) :]:
            lines.append(row(sum(op.seconds for op in rest), f"{len(rest)} other ops"))
        lines.append(row(self.pserver_seconds, "the pservers: rows and updates"))
        left = self.seconds - self.pserver_seconds - sum(op.seconds for op in self.ops)
        return "\n".join([*lines, row(left, "reading batches, and all else")])
