"""Draws the ratios that `speed.py --json FILE` wrote.

python benchmarks/chart.py FILE... docs/images/speed.png
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

WHITE = {"color": "white", "pad": 0}  # keeps the dots out of a number


def distinct(values):
    return list(dict.fromkeys(values))


def draw(rows):
    networks, versions, works = (distinct(row[i] for row in rows if row[0]) for i in range(3))
    figure = Figure(figsize=(10, 0.42 * len(works) + 1.3), layout="constrained")
    panels = figure.subplots(1, len(networks), sharey=True, squeeze=False)[0]
    height = 0.8 / len(versions)
    for network, panel in zip(networks, panels, strict=True):
        for number, version in enumerate(versions):
            own = [(works.index(r[2]), *r[4:]) for r in rows if r[:2] == [network, version]]
            places, ratios, targets = np.transpose(own)
            middles = places - 0.4 + (number + 0.5) * height
            bars = panel.barh(middles, ratios - 1, height, left=1, label=version)
            panel.bar_label(bars, [f"{r:.3g}" for r in ratios], padding=3, fontsize=8, bbox=WHITE)
            panel.vlines(targets, places - 0.45, places + 0.45, "black", "dotted", linewidth=1)
        panel.axvline(1, color="grey", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
        panel.set_yticks(range(len(works)), works)
        panel.set(title=network, xlim=(0.45, 12), ylim=(len(works) - 0.5, -0.5))
    panels[-1].legend(loc="upper right")
    figure.supxlabel("times better than the peer; dots mark the target", fontsize=10)
    return figure


if __name__ == "__main__":
    *files, picture = sys.argv[1:]
    rows = [row for file in files for row in json.loads(Path(file).read_text())]
    draw(rows).savefig(picture, dpi=110)
