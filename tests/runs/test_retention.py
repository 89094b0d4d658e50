import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptfs import CkptfsError, retention

STEPS = st.lists(st.integers(0, 60))
N = st.integers(1, 25)


def test_steps_compare_as_numbers():
    assert retention.largest(2)([9, 10, 100, 2]) == {10, 100}


def test_step_0_is_a_multiple_of_everything_and_shares_the_first_interval():
    assert retention.multiples_of(7)([0, 5, 14]) == {0, 14}
    assert retention.one_per(10)([0]) == {0}
    assert retention.one_per(10)([0, 10, 11, 20, 21]) == {10, 20, 21}


@given(STEPS, N)
def test_one_per_keeps_the_largest_of_each_interval(steps, n):
    intervals = [range(n + 1), *(range(low + 1, low + n + 1) for low in range(n, 61, n))]
    groups = [[step for step in steps if step in interval] for interval in intervals]
    assert retention.one_per(n)(steps) == {max(group) for group in groups if group}


@given(STEPS, N, N)
def test_rules_compose_as_sets_and_leave_their_input_alone(steps, n, m):
    first, second, before = retention.largest(n), retention.multiples_of(m), list(steps)
    assert retention.union(first, second)(steps) == first(steps) | second(steps)
    assert retention.negation(first)(steps) == set(steps) - first(steps)
    assert len(first(steps)) == min(n, len(set(steps)))
    assert steps == before


@pytest.mark.parametrize("rule", [retention.largest, retention.multiples_of, retention.one_per])
@pytest.mark.parametrize("n", [0, -1, 1.5, "2"])
def test_n_is_a_whole_number_of_at_least_one(rule, n):
    with pytest.raises(CkptfsError, match="at least 1"):
        rule(n)


def test_a_union_of_nothing_is_refused():
    with pytest.raises(CkptfsError, match="at least one"):
        retention.union()
