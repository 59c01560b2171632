import math

from hypothesis import given
from hypothesis import strategies as st

from envbuild.bundles.bisection import find_boundary


@given(st.integers(2, 300), st.data())
def test_the_search_takes_log2_steps(count, data):
    first_bad, asked = data.draw(st.integers(1, count - 1)), []

    def judge(position):
        asked.append(position)
        return "bad" if position >= first_bad else "good"

    assert find_boundary(count, judge) == (first_bad - 1, first_bad)
    assert len(asked) <= math.ceil(math.log2(count - 1))


@given(st.integers(2, 60), st.data())
def test_only_skipped_releases_are_left_between_the_answers(count, data):
    first_bad, asked = data.draw(st.integers(1, count - 1)), []
    broken = data.draw(st.sets(st.integers(0, count)))

    def judge(position):
        asked.append(position)
        return "skipped" if position in broken else "bad" if position >= first_bad else "good"

    good, bad = find_boundary(count, judge)
    assert good < first_bad <= bad
    assert set(range(good + 1, bad)) <= broken
    assert len(asked) == len(set(asked))
