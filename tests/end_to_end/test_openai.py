"""OpenAI's own SDK against real processes, checking each response against its published types."""

import openai
import pytest
import torch
from tokenizers import Tokenizer

from chairlift.v1 import inference_pb2 as api
from tests.support.oracle import random_prompts

# The SDK warns of `client.completions`.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "tiny", "messages": MESSAGES, "max_completion_tokens": 12, "seed": 3, "n": 2}
CHAT |= {"logprobs": True, "top_logprobs": 3}


def connect(server, strict):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{server.http_port}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=strict,
    )


@pytest.fixture
def client(server):
    with connect(server, strict=True) as client:
        yield client


@pytest.fixture
def default_client(server):
    """The types allow no null for a chunk's `finish_reason` or an echo's first log probability."""
    with connect(server, strict=False) as client:
        yield client


@torch.no_grad()
def oracle_logprobs(tiny, token_ids):
    table = tiny.oracle(torch.tensor([token_ids])).logits[0, :-1].log_softmax(-1)
    return table[range(len(table)), token_ids[1:]].tolist(), table.max(-1).values.tolist()


def test_models(client):
    [model] = client.models.list()
    assert (model.id, client.models.retrieve("tiny")) == ("tiny", model)


def test_chat_is_the_same_streamed_and_whole_and_over_grpc(server, client):
    whole = client.chat.completions.create(**CHAT)
    with client.chat.completions.stream(**CHAT, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    start = api.Start(messages=MESSAGES, max_tokens=12, n=2, sampling={"seed": 3})
    events = server.stub.Complete(start).choices
    assert events[0].text != events[1].text
    assert whole.usage == streamed.usage
    assert whole.usage.completion_tokens == sum(len(event.token_ids) for event in events)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    for completion in (whole, streamed):
        for choice, event in zip(completion.choices, events, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", event.text)
            tokens = choice.logprobs.content
            assert [len(token.top_logprobs) for token in tokens] == [3] * len(event.token_ids)
            data = b"".join(bytes(token.bytes) for token in tokens if token.token != "<|end|>")
            assert data.decode(errors="replace") == event.text


def test_completions_are_the_same_streamed_and_whole(client, default_client):
    request = {"model": "tiny", "prompt": ["One", "Two"], "n": 2, "seed": 0, "logprobs": 2}
    whole = client.completions.create(**request).choices
    chunks = [c.choices[0] for c in default_client.completions.create(**request, stream=True)]
    assert [choice.index for choice in whole] == [0, 1, 2, 3]
    for choice in whole:
        parts = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        offsets = [offset for part in parts for offset in part.logprobs.text_offset]
        assert offsets == choice.logprobs.text_offset
        assert parts[-1].finish_reason == choice.finish_reason


def test_echo_scores_prompts_as_transformers_does(tiny, default_client):
    prompts = random_prompts([1, 5, 150])  # The last takes several steps.
    request = {"model": "tiny", "prompt": prompts, "echo": True, "logprobs": 1, "n": 2}
    completion = default_client.completions.create(**request, max_tokens=0)
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (156, 0)
    assert len(completion.choices) == 6
    for choice in completion.choices:
        chosen, best = oracle_logprobs(tiny, prompts[choice.index // 2])
        first, *rest = choice.logprobs.token_logprobs
        assert (first, rest) == (None, pytest.approx(chosen, abs=1e-3))
        tops = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert tops == pytest.approx(best, abs=1e-3)


def test_a_greedy_continuation_scores_exactly_as_its_top_token(server, default_client):
    start = api.Start(token_ids=[5], max_tokens=8, ignore_eos=True, sampling={"temperature": 0})
    prompt = [5, *server.stub.Complete(start).choices[0].token_ids]
    request = {"model": "tiny", "prompt": prompt, "echo": True, "logprobs": 1, "temperature": 0}
    logprobs = default_client.completions.create(**request, max_tokens=1).choices[0].logprobs
    assert len(logprobs.tokens) == 10
    assert logprobs.token_logprobs[1:] == [max(top.values()) for top in logprobs.top_logprobs[1:]]


def test_prompt_logprobs_over_grpc(tiny, server):
    [prompt] = random_prompts([70])
    start = api.Start(token_ids=prompt, max_tokens=0, sampling={"prompt_logprobs": 0})
    [event] = server.stub.Complete(start).choices
    assert (event.token_ids, event.text) == ([], "")
    assert [entry.chosen.token_id for entry in event.prompt_logprobs] == prompt[1:]
    scores = [entry.chosen.logprob for entry in event.prompt_logprobs]
    assert scores == pytest.approx(oracle_logprobs(tiny, prompt)[0], abs=1e-3)


def test_min_tokens_holds_off_the_end(tiny, client):
    x = Tokenizer.from_file(str(tiny.folder / "tokenizer.json")).token_to_id("x")
    request = {"model": "tiny", "messages": MESSAGES, "logit_bias": {"256": 100, str(x): 50}}
    [choice] = client.chat.completions.create(**request, extra_body={"min_tokens": 3}).choices
    assert (choice.message.content, choice.finish_reason) == ("xxx", "stop")


def test_errors_become_the_sdks_exceptions(client):
    for kind, param, code, fields in [
        (openai.NotFoundError, "model", "model_not_found", {"model": "other"}),
        (openai.BadRequestError, "top_p", "invalid_argument", {"top_p": 2, "stream": True}),
        (openai.BadRequestError, "messages", "context_length_exceeded", {"max_tokens": 9000}),
    ]:
        with pytest.raises(kind) as caught:
            client.chat.completions.create(**{"model": "tiny", "messages": MESSAGES} | fields)
        assert (caught.value.param, caught.value.code) == (param, code)
