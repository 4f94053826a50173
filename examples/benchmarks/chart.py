"""Draw the last result of the decoded benchmark. Needs matplotlib."""

import argparse
import json
import math
from pathlib import Path

from matplotlib.figure import Figure

from .decoded import CASES, RATE

COLUMNS = 2
PIXELS = {"small": "500 x 375", "large": "1024 x 768"}


def title(case: str) -> str:
    kind, workers = CASES[case]
    return f"{PIXELS[kind]}, {f'{workers} workers, by the clock' if workers else 'one process, by CPU time'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--result", type=Path, default="build/benchmarks/decoded.json")
    parser.add_argument("--output", type=Path, default="docs/decoded.png")
    args = parser.parse_args()

    bars = {}
    for row in json.loads(args.result.read_text())["tables"]["Throughput"]:
        bars.setdefault(row["case"], {})[row["loader"]] = row[RATE]

    rows = math.ceil(len(bars) / COLUMNS)
    figure = Figure(figsize=(10, 0.5 + 1.7 * rows), layout="constrained")
    panels = figure.subplots(rows, COLUMNS, squeeze=False).flatten()
    for panel, (case, rates) in zip(panels, bars.items(), strict=False):
        colours = ["#1f6feb" if loader.startswith("streammix") else "#a8b1bb" for loader in rates]
        panel.bar_label(panel.barh(list(rates), list(rates.values()), color=colours), fmt="{:,.0f}", padding=3)
        panel.set_title(title(case), loc="left", fontsize=10, fontweight="bold")
        panel.set(xticks=[], xlim=(0, 1.2 * max(rates.values())))
        panel.invert_yaxis()
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    for panel in panels[len(bars) :]:
        panel.set_visible(False)
    figure.suptitle("Images a second, from JPEG shards to random 224 x 224 crops (each panel has its own scale)")
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
