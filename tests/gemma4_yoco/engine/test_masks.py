"""The masks of rows with drafts, against a constraint that is really given those tokens."""

import numpy as np
import pytest

from gemma4_yoco.engine.masks import Masks, Wanted
from gemma4_yoco.server.grammar import Grammar
from gemma4_yoco.server.restrictions import BadWords, ThinkingBudget, endings_of
from gemma4_yoco.server.vocabulary import TokenTable
from tests.gemma4_yoco.engine.test_async_engine import Counting
from tests.gemma4_yoco.text.families import GEMMA as TOKENIZER

TABLE, WORDS = TokenTable(TOKENIZER, 300, [1]), 10
encode = TOKENIZER.encode_rendered


def lark(source):
    grammar = Grammar(TOKENIZER)
    return TABLE.constraint(grammar.source(grammar.nested(source)), "grammar")


def without(word, inner):
    return BadWords(inner, endings_of([word], TOKENIZER))


def thinking(budget):
    return ThinkingBudget(TABLE.anything(), budget, TOKENIZER, encode("<|channel>thought\n"))


CASES = [  # a constraint, drafts, and how many of those get a mask for the row after them
    (lambda: lark("start: /a[bc]d+/"), "abdd", 4),
    (lambda: lark("start: /a[bc]d+/"), "abbd", 2),
    (lambda: lark('start: "ab"'), "abab", 2),
    (lambda: lark('start: a "!"\na[stop="b"]: /[a-z]*/'), "ab!!", 3),
    (lambda: without("abd", lark("start: /[a-d]+/")), "abda", 2),
    (lambda: without("abc", lark('start: "abc"')), "abca", 1),  # after "ab", nothing is left
    (lambda: thinking(2), "abcd", 2),
    (lambda: thinking(1), "a<channel|>bc", 4),
]


def test_drafts_are_masked_as_if_accepted_and_leave_their_constraints_as_they_were():
    wanted = [Wanted(make(), 5 * i, encode(text)) for i, (make, text, _) in enumerate(CASES)]
    masks = Masks(5 * len(CASES), WORDS, 5 * len(CASES))
    assert not masks.fill(wanted)
    for (make, _, count), (constraint, row, drafts) in zip(CASES, wanted, strict=True):
        places, real = masks.index[row : row + 5], make()
        assert (places >= 0).tolist() == [i <= count for i in range(5)]
        np.testing.assert_array_equal(constraint.mask(), real.mask())
        constraint.check()
        for place, token in zip(places[: count + 1], [*drafts, 0], strict=False):
            np.testing.assert_array_equal(masks.allowed[place], real.mask())
            real.accept(token)


@pytest.mark.parametrize(("breaks", "failed", "masked"), [(30, [0], 0), (32, [], 2)])
def test_a_mask_that_fails_only_after_a_draft_fails_no_request(breaks, failed, masked):
    masks = Masks(4, 8, 4)
    assert list(masks.fill([Wanted(Counting(breaks), 0, [30, 31, 32])])) == failed
    assert np.count_nonzero(masks.index >= 0) == masked
