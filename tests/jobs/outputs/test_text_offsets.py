import pytest

from infer.jobs.outputs.text_offsets import offsets_in


@pytest.mark.parametrize(
    ("text", "tokens", "expected"),
    [
        pytest.param("Hi you", "<s>| Hi| you", [0, 0, 2], id="a space before the first word"),
        pytest.param("a</s>b c", "<s>| a|</s>| b| c|</s>", [0, 0, 1, 5, 6, 8], id="a control token that is typed"),
        pytest.param("a b", "a|<end>| b|</s>", [0, 1, 1, 3], id="one that is hidden"),
        pytest.param("a \n<e>  b", "a|<e>|b|</s>", [0, 3, 8, 9], id="one that swallows whitespace"),
        pytest.param("e\u0301 x y", "\u00e9| x| y|</s>", [0, 2, 4, 6], id="normalized"),
        pytest.param("a b", "a| bc|d|e", [0, 1, 3, 3], id="cut by a stop string"),
        pytest.param("c a b c d", "<s>|c| d", [0, 6, 7], id="truncated on the left"),
        pytest.param("a b c d", "a| d", [0, 5], id="truncated in the middle"),
        pytest.param(
            "\u65e5a\ufffdb", "\udce6|\udc97\udca5|a|\udce6|b|</s>", [0, 1, 1, 2, 3, 4], id="parts of characters"
        ),
    ],
)
def test_each_token_is_found_in_the_text(text, tokens, expected):
    assert list(offsets_in(text, tokens.encode(errors="surrogateescape").split(b"|"))) == expected
