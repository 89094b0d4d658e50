"""The records of an index that are read without protobuf mean what protobuf says that they mean."""

from dataclasses import astuple

from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from ckptfs.formats.tensorflow.index import NEW_HEADER, any_entry, any_header, usual_entry, usual_header


def numbers(bits):
    return st.integers(0, bits).flatmap(lambda width: st.integers(0, 2**width - 1))


ENTRIES = st.builds(
    BundleEntryProto,
    dtype=st.integers(1, 127),
    shape=st.lists(numbers(63), max_size=8).map(lambda shape: {"dim": [{"size": size} for size in shape]}),
    shard_id=numbers(28),
    offset=numbers(63),
    size=numbers(63),
    crc32c=numbers(32),
)
HEADERS = st.builds(BundleHeaderProto, num_shards=st.integers(1, 2**28 - 1), version=st.just({"producer": 1}))
# Tags, short lengths and the ends of varints make a damaged record that still parses likely.
BYTES = st.sampled_from(b"\0\1\2\3\x08\x10\x12\x18\x1a\x20\x28\x35\x3a\x7f\x80\xff") | st.integers(0, 255)


@st.composite
def mutated(draw, messages):
    data = bytearray(draw(messages).SerializeToString())
    for _ in range(draw(st.integers(1, 2))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.sampled_from([0, 1, 1, 2, 100]))] = draw(st.lists(BYTES, max_size=2))
    return bytes(data)


@given(ENTRIES)
def test_a_whole_tensors_entry_is_read_without_protobuf(entry):
    encoded, shape = entry.SerializeToString(), tuple(dimension.size for dimension in entry.shape.dim)
    expected = (encoded, entry.dtype, shape, entry.shard_id, entry.offset, entry.size, entry.crc32c, ())
    assert astuple(usual_entry(encoded)) == expected


@settings(max_examples=400)
@given(mutated(ENTRIES))
def test_a_changed_entry_is_left_to_protobuf_or_read_alike(encoded):
    if entry := usual_entry(encoded):
        assert astuple(entry) == astuple(any_entry(encoded))


@given(HEADERS, mutated(HEADERS))
def test_a_header_is_left_to_protobuf_or_read_alike(header, changed):
    assert usual_header(header.SerializeToString())[1:] == (header.num_shards, False)
    assert usual_header(changed) is None or usual_header(changed) == any_header(changed)


def test_a_new_header_is_tensorflows():
    assert any_header(BundleHeaderProto(num_shards=1, version={"producer": 1}).SerializeToString()) == NEW_HEADER
