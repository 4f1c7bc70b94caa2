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


def measure(tokenizer, kind, tokens):
    work, runs = workload(tokenizer, kind, tokens), {}
    for name in NAMES:
        if (name, kind) == ("sglang", "json") and tokens > 5000:
            continue  # quadratic: it would take minutes, and is the slowest by far at the smaller size
        runs[name], read = getattr(drivers, name)(work, tokenizer)
        work.check(*read(runs[name]()))
    cost = {name: seconds / len(work.ids) * 1e6 for name, seconds in best_times(runs, rounds=15).items()}
    return {
        "workload": kind,
        "tokens": len(work.ids),
        "microseconds": cost,
        "ratio": min(cost[name] for name in PEERS if name in cost) / cost["ours"],
        "ratio_ids": cost["transformers_ids"] / cost["ours_ids"],
    }


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--tokens", type=int, nargs="+", default=[2000, 20000])
    arguments.add_argument("--json", type=Path, help="also write the figures here")
    options = arguments.parse_args()
    tokenizer, rows = load_tokenizer(), []
    print("µs of CPU a token; every result checked")
    print(
        f"{'workload':9}{'tokens':>7}",
        *(f"{name:>9.9}" for name in NAMES[:4]),
        "  ratio |  our ids   tf ids  ratio",
    )
    for tokens in options.tokens:
        for kind in KINDS:
            rows.append(row := measure(tokenizer, kind, tokens))
            cells = [
                f"{row['microseconds'][name]:9.2f}" if name in row["microseconds"] else f"{'-':>9}"
                for name in NAMES
            ]
            print(f"{kind:9}{row['tokens']:7}", *cells[:4], f"{row['ratio']:6.1f}× |", end="")
            print(*cells[4:], f"{row['ratio_ids']:5.1f}×", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
