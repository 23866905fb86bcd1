from itertools import count

import numpy as np

from fedaudit.support.memo import Memo


def test_equal_content_is_made_once_and_anything_else_anew():
    memo, made = Memo(100), count()
    zeros = np.zeros((2, 4), dtype=np.uint8)
    inputs = [[zeros], [zeros.copy()], [zeros.T], [zeros.view(np.int8)], [zeros, "a"], [zeros + 1]]
    assert [memo.get(each, 1, made.__next__) for each in inputs] == [0, 0, 1, 2, 3, 4]


def test_the_least_recently_used_make_room():
    memo, made = Memo(10), count()
    assert [memo.get([name], 4, made.__next__) for name in "abacab"] == [0, 1, 0, 2, 0, 3]
    assert [memo.get(["huge"], 11, made.__next__) for _ in range(2)] == [4, 5]
