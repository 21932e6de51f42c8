"""The README's chart: every float32 row against its fastest peer."""

from pathlib import Path

from benchmarks.results import Results
from benchmarks.targets import PEERS, relative_time

COLOURS = ("#8fb8de", "#1f5c99", "#0b2540")
LOSING = "#c0392b"


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    times = {row.key: (row.label, relative_time(row, "optimize", PEERS)) for row in results.speed}
    speeds = {(label, key[2]): 1 / time for key, (label, time) in times.items() if time}
    labels = list(dict.fromkeys(label for label, _ in speeds))
    counts = sorted({threads for _, threads in speeds})
    figure = Figure(figsize=(7, 1.4 + 0.19 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    height = 0.84 / max(len(counts), 1)
    for index, threads in enumerate(counts):
        own = {labels.index(label): x for (label, count), x in speeds.items() if count == threads}
        bars = axes.barh(
            [place + (index + 0.5) * height - 0.42 for place in own],
            [speed - 1 for speed in own.values()],
            height,
            left=1,
            color=COLOURS[index % len(COLOURS)],
            label=f"{threads} thread{'s' * (threads > 1)}",
        )
        texts = axes.bar_label(bars, [f"{x:.2f}" for x in own.values()], padding=2, fontsize=8)
        for text, speed in zip(texts, own.values(), strict=True):
            text.set_color(LOSING if speed < 1 else "black")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlim(min([1, *speeds.values()]) - 0.06, max([1, *speeds.values()]) + 0.06)
    axes.set_xlabel("Speed of ferrule.optimize over the row's fastest peer, float32")
    axes.set_title(results.setting.get("CPU", ""), fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(counts), frameon=False)
    # The same results give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "ferrule", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
