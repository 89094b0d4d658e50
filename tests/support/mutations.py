"""Small random changes to a file's bytes, for Hypothesis."""

from hypothesis import strategies as st

# The largest and the most negative numbers, as varints and as text, and what ends a string or opens a scope.
_TELLING = [b"\xff" * 9 + b"\1", b"\xff" * 6 + b"\x7f", b"9" * 20, b"-", b"\0", b"\\", b"'", b'"', b"(", b"{", b"/"]
_NEW_BYTES = st.binary(max_size=3) | st.sampled_from(_TELLING)
# Where, how many bytes go (None: as many as come), and what comes.
MUTATIONS = st.lists(
    st.tuples(st.integers(0, 1 << 16), st.sampled_from([None, None, None, 0, 1, 1 << 16]), _NEW_BYTES),
    min_size=1,
    max_size=3,
)


def mutated(data, mutations):
    for place, removed, new in mutations:
        start = place * 7919 % (len(data) + 1)  # Hypothesis favours small numbers; this spreads them
        data = data[:start] + new + data[start + (len(new) if removed is None else removed) :]
    return data
