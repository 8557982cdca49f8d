"""What each precision costs against float32: perplexity, and how often the top token is the same.

    python -m benchmarks.quality [MODEL]

The texts come with Python: the language reference for English, and standard modules for code.
"""

import inspect
import math
import statistics
import sys
from importlib import import_module
from pydoc_data.topics import topics

from benchmarks.server import SMOL, serving
from chairlift import Client

NUM_TOKENS = 1024
TEXTS = {
    "English": [topics[name] for name in ("execmodel", "types", "specialnames", "naming")],
    "code": [
        inspect.getsource(import_module(name))[8000:]
        for name in ("argparse", "tarfile", "zipfile", "smtplib")
    ],
}
PRECISIONS = {"float32": ["--dtype=float32"], "default": [], "int8": ["--quantization=int8"]}


def score(client: Client, texts: list[str]) -> tuple[float, list[int]]:
    """The perplexity, and the likeliest token at each position."""
    running = [
        client.generate(client.tokenize(text)[:NUM_TOKENS], max_tokens=1, prompt_logprobs=1)
        for text in texts
    ]
    entries = [entry for each in running for entry in each.result().choices[0].prompt_logprobs]
    perplexity = math.exp(-statistics.fmean(entry.chosen.logprob for entry in entries))
    return perplexity, [entry.top[0].token_id for entry in entries]


def main(model: str = SMOL) -> None:
    exact: dict[str, tuple[float, list[int]]] = {}
    for precision, flags in PRECISIONS.items():
        with (
            serving(model, *flags, "--log-level=error") as server,
            Client(server.grpc_address) as client,
        ):
            for kind, texts in TEXTS.items():
                perplexity, top = score(client, texts)
                exact_perplexity, exact_top = exact.setdefault(kind, (perplexity, top))
                same = statistics.fmean(a == b for a, b in zip(top, exact_top, strict=True))
                print(
                    f"{precision}, {kind}: perplexity {perplexity:.3f} "
                    f"({perplexity / exact_perplexity - 1:+.2%}), "
                    f"same top token {same:.1%} of {len(top)}"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
