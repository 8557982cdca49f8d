import json

import pytest

from chairlift.bench.dataset import read_samples, replay
from chairlift.bench.errors import BenchError
from chairlift.bench.workload import Filler, Request

HELLO = {"role": "user", "content": "hello"}
ENTRIES = [
    {"prompt": "café\u2028au lait", "max_tokens": 3, "note": "ignored"},
    {"prompt": [1, 2]},
    {"custom_id": "a", "body": {"messages": [HELLO], "max_completion_tokens": 5}},
    {"conversations": [{"from": "gpt", "value": "unasked"}]},
    {
        "conversations": [
            {"from": "system", "value": "be brief"},
            {"from": "human", "value": "why?"},
            {"from": "gpt", "value": "because of it"},
        ]
    },
]
SAMPLES = [("café\u2028au lait", 3), ([1, 2], None), ((HELLO,), 5), ("why?", 4)]
LINES = [json.dumps(entry, ensure_ascii=False) for entry in ENTRIES]


@pytest.fixture
def read(tmp_path):
    def read(data, most=100):
        (tmp_path / "file").write_bytes(data)
        return read_samples(tmp_path / "file", most)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["\n".join(LINES), "\r\n" + "\r\n \r\n".join(LINES) + "\r\n", json.dumps(ENTRIES, indent=2)],
    ids=["clean", "spaced", "array"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, text, encoding):
    assert read(text.encode(encoding)) == SAMPLES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        (b'{"prompt": [-1]}', "prompt"),
        (b'{"text": "a"}', "needs a"),
        (b'"a"', "object"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "surrogates"),
    ],
)
def test_a_bad_line_is_named(read, line, cause):
    with pytest.raises(BenchError, match=f"line 3: .*{cause}"):
        read(b'{"prompt": "a"}\r\n\r\n' + line + b'\r\n{"prompt": "b"}')


def test_an_empty_or_cut_file_is_refused(read):
    with pytest.raises(BenchError, match="no prompts"):
        read(b"\n")
    with pytest.raises(BenchError, match="line 2: the file ends"):
        read(b'[{"prompt": "a"},\n')


def test_only_as_much_is_parsed_as_is_wanted(read):
    assert read(b'{"prompt": "a"}\nrubbish', most=1) == [("a", None)]


def test_a_prompt_is_sent_as_it_stands_once_and_then_opens_differently():
    given = [Request("text", 1), Request([7], 2), Request((HELLO,), 3)]
    requests = replay(given, 8, Filler("0"), 0, is_repeat=False)
    assert requests[:3] == given
    assert len({str(request.prompt) for request in requests}) == 8
    text, ids, (message,) = (request.prompt for request in requests[3:6])
    assert (text[-5:], ids[-1], message["content"][-6:]) == (" text", 7, " hello")
    assert replay(given, 1, Filler("0"), 0, is_repeat=True) != given[:1]
