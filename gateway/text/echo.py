"""A prompt as the start of a choice's text."""

from collections.abc import Sequence
from itertools import accumulate

from gateway.text.detokenizer import Detokenizer, Pieces


def echo(pieces: Pieces, token_ids: Sequence[int], given_text: str) -> tuple[str, list[int]]:
    """The prompt's text, exactly as given if it was, and where each token begins in it."""
    texts = list(map(Detokenizer(pieces, ()).add, token_ids))
    if not given_text:
        return "".join(texts), list(accumulate(map(len, texts[:-1]), initial=0))
    offsets, at = [], 0
    for token_id, text in zip(token_ids, texts, strict=True):
        offsets.append(min(at, len(given_text)))
        if pieces[token_id] == "":  # A special token, which the tokenizer may have added.
            label = pieces.label(token_id)
            at += len(label) if given_text.startswith(label, at) else 0
        else:  # SentencePiece adds a space at the start.
            at += len(text) - (text.startswith(" ") and not given_text.startswith(" ", at))
    return given_text, offsets
