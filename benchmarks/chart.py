"""Draws the speeds in a benchmarks.json as an SVG file."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

OURS = {"overlap": "Cleave, async with overlap", "async": "Cleave, async", "sync": "Cleave, sync"}
PEERS = {
    "fbgemm": "PyTorch with FBGEMM, one process",
    "pytorch": "PyTorch, one process",
    "tensorflow": "TensorFlow parameter servers",
    "paddle": "PaddlePaddle parameter servers",
}


def draw(axes, entries):
    for name, label in (OURS | PEERS).items():
        runs = [entry for entry in entries if entry["name"] == name and entry["median"]]
        if not runs:
            continue
        best = max(runs, key=lambda entry: entry["median"])
        median, low, high = best["median"], min(best["values"]), max(best["values"])
        color = "#1f6fb2" if name in OURS else "#a0a6ad"
        axes.barh(label, median, xerr=[[median - low], [high - median]], color=color)
        remark = "" if best["learnt"] else " (learns less)"
        axes.text(high, label, f"  {median:,.0f}{remark}", verticalalignment="center")
    axes.margins(x=0.3)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    report = json.loads(args.json.read_text())
    drawn = [entry for entry in report["contestants"] if entry["name"] in OURS | PEERS]
    workloads = list(dict.fromkeys(entry["workload"] for entry in drawn))
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for axes, workload in zip(panels, workloads, strict=True):
        draw(axes, [entry for entry in drawn if entry["workload"] == workload])
        axes.set_title(f"{workload}: samples per second", loc="left")
    panels[0].invert_yaxis()
    figure.supxlabel(
        f"Median and range of {report['rounds']} rounds on {report['machine']}", size=9
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cleave"}):
        figure.savefig(args.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
