import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from chairlift.errors import StartupError
from gateway.text.detokenizer import Detokenizer, Pieces

WORDS = ["hello world", " the théâtre ", "日本語", "😀😃", "\n\n", "\ufffd", "<0x41>"]


def byte_level():
    """Its merges cut across characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(WORDS, trainer)
    return tokenizer


def sentence_piece(metaspace=False):
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁helowrdté日", "▁w", "he", "▁he", "▁▁"]
    merges = [("▁", "w"), ("h", "e"), ("▁", "he"), ("▁", "▁")]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    llama = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Metaspace(), decoders.ByteFallback()]
        if metaspace
        else [*llama, decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


BYTE_LEVEL = byte_level()


@pytest.fixture(scope="module", params=[byte_level, sentence_piece, lambda: sentence_piece(True)])
def tokenizer(request):
    tokenizer = request.param()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens(["<thïnk 日>"])
    return tokenizer


def stream(tokenizer, prompt, output):
    detokenizer = Detokenizer(Pieces(tokenizer), prompt)
    return [*map(detokenizer.add, output), detokenizer.flush()]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([*WORDS, "<s>", "<thïnk 日>"]) | st.text(max_size=4), max_size=8))
def test_joined_deltas_equal_the_whole_text(tokenizer, words):
    prompt, output = tokenizer.encode("he").ids, tokenizer.encode("".join(words)).ids
    assert "he" + "".join(stream(tokenizer, prompt, output)) == tokenizer.decode(prompt + output)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(0, 320), max_size=12))
def test_any_ids_give_the_librarys_text(token_ids):
    assert "".join(stream(BYTE_LEVEL, [], token_ids)) == BYTE_LEVEL.decode(token_ids)


@pytest.mark.parametrize("num_in_prompt", [0, 1, 2, 3])
def test_a_split_character_arrives_whole(tokenizer, num_in_prompt):
    token_ids = tokenizer.encode("he𐍈").ids
    cut = len(token_ids) - 4 + num_in_prompt
    deltas = stream(tokenizer, token_ids[:cut], token_ids[cut:])
    assert deltas == [""] * (3 - num_in_prompt) + ["𐍈", ""]


def test_an_unfinished_character_is_flushed(tokenizer):
    token_ids = tokenizer.encode("he𐍈").ids
    assert stream(tokenizer, token_ids[:-4], token_ids[-4:-2]) == ["", "", "\ufffd"]


def test_stray_bytes_do_not_hold_text_back(tokenizer):
    *_, stray = tokenizer.encode("𐍈").ids
    assert stream(tokenizer, [], [stray] * 3) == ["\ufffd"] * 3 + [""]


def test_special_and_unknown_ids_have_no_text(tokenizer):
    special = tokenizer.token_to_id("<s>")
    assert stream(tokenizer, [9999], [special, 9999]) == ["", "", ""]
    assert [Pieces(tokenizer).label(i) for i in (special, 9999)] == ["<s>", ""]


def test_a_decoder_that_needs_context_is_refused():
    tokenizer = byte_level()
    tokenizer.decoder = decoders.BPEDecoder()
    with pytest.raises(StartupError, match="BPEDecoder"):
        Pieces(tokenizer)
