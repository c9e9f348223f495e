"""Draws the table of PopTorch training in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\| [\d,]+ \| ([\d.]+) \|", page, re.MULTILINE)
    names, ratios = zip(*sorted(rows, key=lambda row: float(row[1])))
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.bar_label(axes.barh(names, list(map(float, ratios)), color="#3a7d44"), ratios, padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Training speed, as a multiple of the best PyTorch")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "training.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
