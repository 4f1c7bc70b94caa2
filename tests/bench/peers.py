"""Our parser against vLLM's, SGLang's and transformers', on the same tokens in one run.

It needs the peers' environment, which `make bench` sets up.
"""

import argparse
import json
from pathlib import Path

from tests.bench import drivers
from tests.bench.workloads import KINDS, best_times, load_tokenizer, workload

PEERS = ("vllm", "sglang", "transformers")
NAMES = ("ours", *PEERS, "ours_ids", "transformers_ids")
SIZES = {"plain": (400, 2000), "tools": (400, 2000), "json": (100, 2000), "xml": (100, 2000)}


def measure(tokenizer, kind, tokens):
    work, runs = workload(tokenizer, kind, tokens), {}
    for name in NAMES:
        if name == "sglang" and kind == "json" and tokens > 5000:
            continue  # quadratic: it would take minutes, and is the slowest by far at the smaller size
        runs[name] = drivers.joined(getattr(drivers, name), work, tokenizer)
    cost = {name: seconds / len(work.ids) * 1e6 for name, seconds in best_times(runs, rounds=30).items()}
    return {
        "workload": kind,
        "tokens": len(work.ids),
        "microseconds": cost,
        "ratio": min(cost[name] for name in PEERS if name in cost) / cost["ours"],
        "ratio_ids": cost["transformers_ids"] / cost["ours_ids"],
    }


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--tokens", type=int, nargs="+", help="other sizes than the usual ones")
    arguments.add_argument("--json", type=Path, help="also write the figures here")
    arguments.add_argument("--chart", type=Path, help="draw the figures in this SVG file")
    options = arguments.parse_args()
    tokenizer, rows = load_tokenizer(), []
    print("µs of CPU a token, with the result joined; every result checked")
    print(
        f"{'workload':9}{'tokens':>7}",
        *(f"{name:>9.9}" for name in NAMES[:4]),
        "  ratio |  our ids   tf ids  ratio",
    )
    for kind in KINDS:
        for tokens in options.tokens or SIZES[kind]:
            rows.append(row := measure(tokenizer, kind, tokens))
            cells = [
                f"{row['microseconds'][name]:9.2f}" if name in row["microseconds"] else f"{'-':>9}"
                for name in NAMES
            ]
            print(f"{kind:9}{row['tokens']:7}", *cells[:4], f"{row['ratio']:6.1f}× |", end="")
            print(*cells[4:], f"{row['ratio_ids']:5.1f}×", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    if options.chart:
        draw(rows, options.chart)


def draw(rows, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    bars = {
        "fastest peer": ("#9aa5b1", [row["ratio"] * row["microseconds"]["ours"] for row in rows]),
        "thinkroute": ("#1f6feb", [row["microseconds"]["ours"] for row in rows]),
    }
    for shift, (label, (color, costs)) in zip((-0.2, 0.2), bars.items(), strict=True):
        drawn = axes.bar([n + shift for n in range(len(rows))], costs, 0.4, label=label, color=color)
        axes.bar_label(drawn, fmt="%.2f")
    axes.set_xticks(
        range(len(rows)), [f"{row['workload']}, {row['tokens']:,}\n{row['ratio']:.1f}×" for row in rows]
    )
    axes.set_ylabel("µs of CPU a token")
    axes.margins(y=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2, loc="upper right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "thinkroute"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
