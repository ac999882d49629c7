"""Draws the ratios that `speed.py --json FILE` wrote.

python benchmarks/chart.py FILE docs/images/speed.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

MET, MISSED = "#2a7fb8", "#d9822b"


def draw(rows):
    networks = list(dict.fromkeys(network for network, *_ in rows if network))
    figure = Figure(figsize=(9, 0.27 * len(rows) + 1.5), layout="constrained")
    panels = figure.subplots(len(networks), sharex=True, squeeze=False)[:, 0]
    for network, panel in zip(networks, panels, strict=True):
        _, works, rivals, ratios, targets = zip(*(r for r in rows if r[0] == network), strict=True)
        names = [f"{w} / {r.split(':')[0]}" for w, r in zip(works, rivals, strict=True)]
        colours = [MET if r >= t else MISSED for r, t in zip(ratios, targets, strict=True)]
        places = range(len(names))
        bars = panel.barh(places, [r - 1 for r in ratios], left=1, color=colours, tick_label=names)
        panel.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=6, fontsize=8)
        panel.plot(targets, places, "k|", markersize=12)
        panel.axvline(1, color="grey", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
        panel.set(title=network, xlim=(0.4, 12), ylim=(len(names) - 0.5, -0.5))
        panel.tick_params(labelsize=8)
    panels[-1].set_xlabel("times better than the peer; a tick marks the target, orange a miss")
    return figure


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())).savefig(sys.argv[2], dpi=110)
