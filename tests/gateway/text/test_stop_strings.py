from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.text.stop_strings import StopStrings


def expected(text, stops):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, matches))], True
    return text, False


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_the_split_makes_no_difference(pieces, stops):
    finder, released = StopStrings(stops), ""
    for piece in pieces:
        released += finder.release(piece)
        if finder.found:
            break
        assert not finder.held or any(stop.startswith(finder.held) for stop in stops)
    assert (released + finder.held, finder.found) == expected("".join(pieces), stops)


def test_text_before_a_match_in_the_same_piece_arrives():
    finder = StopStrings(["END"])
    assert [finder.release(piece) for piece in ("one E", "N", "d two ENDs")] == [
        "one ",
        "",
        "ENd two ",
    ]
    assert finder.found
