"""How many of the qwen3 cases each engine's server gets right, with its own parsers and with ours."""

import openai

from tests.support.plugin import (
    QWEN3_CASES,
    case_server,
    expected_meaning,
    installed_plugin,
    meaning,
    parser_flags,
    run_case,
)

OWN = {"vllm": ("qwen3", "hermes"), "sglang": ("qwen3", "qwen25")}


def passes(server, case, stream):
    try:
        return meaning(*run_case(server, case, stream=stream)) == expected_meaning(case)
    except openai.APIError:
        return False


def main():
    print(f"| Server | Parsers | Streamed, of {len(QWEN3_CASES)} | Whole | Missed |\n|---|---|---|---|---|")
    with installed_plugin() as env:
        for kind, own in OWN.items():
            for names in (own, ("thinkroute", "thinkroute")):
                with case_server(kind, *parser_flags(kind, *names), env=env) as server:
                    streamed, whole = (
                        {case["id"] for case in QWEN3_CASES if not passes(server, case, stream)}
                        for stream in (True, False)
                    )
                counts = [len(QWEN3_CASES) - len(missed) for missed in (streamed, whole)]
                cells = [kind, ", ".join(dict.fromkeys(names)), *counts, " ".join(sorted(streamed | whole))]
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
