import io
import random
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs import storage
from ckptfs.errors import CkptfsError, Damaged, FormatError, Refused
from ckptfs.formats.zip import archive as archive_module
from ckptfs.formats.zip import directory, inflate, is_zip, writer
from ckptfs.formats.zip.archive import Archive
from ckptfs.formats.zip.writer import ZipWriter
from ckptfs.storage import disk
from ckptfs.tensors import limits
from ckptfs.tensors.ranges import Collector, Concatenation, Memory, Zeros

CONTENTS = {"a": b"first member " * 20, "dir/é": bytes(range(256)), "empty": b""}
METHODS = pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])


def packed(contents=CONTENTS, method=zipfile.ZIP_STORED, zip64=False):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method, compresslevel=1) as archive:
        for name, data in contents.items():
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
    return buffer.getvalue()


class Held(Memory, storage.File):
    """A file in memory that counts what is read of it."""

    path, mtime_ns, served = "held.zip", 0, 0

    def is_current(self):
        return True

    def read_into(self, offset, buffer):
        self.served += len(buffer)
        super().read_into(offset, buffer)


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write(path, fill, alignment=1):
    with disk.create(str(path)) as sink:
        archive = ZipWriter(sink, alignment)
        fill(archive)
        archive.finish()
    return path


@METHODS
@pytest.mark.parametrize("zip64", [False, True])
def test_members_read_as_zipfile_wrote_them(method, zip64):
    file = Held(packed(method=method, zip64=zip64))
    assert is_zip(file)
    assert {name: member.data().read() for name, member in Archive(file).members.items()} == CONTENTS


def test_opening_reads_only_the_directory():
    file = Held(packed({"big": bytes(1 << 20)}))
    assert Archive(file).members["big"].data().size == 1 << 20
    assert file.served < 300


@pytest.mark.parametrize("large", [100, 1 << 31])
@pytest.mark.parametrize("deflate", [False, True])
def test_added_and_copied_members_are_aligned_and_read_by_zipfile(tmp_path, monkeypatch, deflate, large):
    monkeypatch.setattr(writer, "_LARGE", large)
    old = Archive(Held(packed(method=zipfile.ZIP_DEFLATED if deflate else zipfile.ZIP_STORED)))

    def fill(archive):
        for name, data in CONTENTS.items():
            archive.add(name, Memory(data), deflate)
            archive.copy(old.members[name], f"copy/{name}")

    path = write(tmp_path / "new.zip", fill, 64)
    assert unpacked(path) == CONTENTS | {f"copy/{name}": data for name, data in CONTENTS.items()}
    members = Archive(storage.open_file(str(path))).members.values()
    assert {(member.stored().extent()[1] % 64, member.is_deflated) for member in members} == {(0, deflate)}


def test_more_members_than_sixteen_bits_count(tmp_path):
    path = write(tmp_path / "many.zip", lambda archive: [archive.add(str(n), Zeros(1)) for n in range(66_000)])
    assert b"PK\6\6" in path.read_bytes()[-100:]
    with zipfile.ZipFile(path) as archive:
        assert len(archive.namelist()) == 66_000


@pytest.mark.parametrize("name", ["a\0b", "\udcff", "x" * 70_000], ids=["nul", "not-utf8", "long"])
def test_a_name_that_would_not_come_back_is_refused(tmp_path, name):
    with pytest.raises(Refused, match="Rename it"):
        write(tmp_path / "new.zip", lambda archive: archive.add(name, Zeros(1)))


def test_damage_is_found_before_any_byte_is_served_and_survives_a_copy(tmp_path):
    file = Held(packed().replace(b"first", b"worst", 1))
    member = Archive(file).members["a"]
    with pytest.raises(Damaged, match="w: fails its checksum"):
        member.data("w").read(100, 1)
    assert Archive(file, verify=False).members["a"].data().read(0, 5) == b"worst"
    with pytest.raises(zipfile.BadZipFile, match="CRC"):
        unpacked(write(tmp_path / "copy.zip", lambda archive: archive.copy(member, "b")))


def test_a_large_deflated_member_is_read_anywhere_without_starting_over():
    data = random.Random(0).randbytes(1 << 14) * 2560
    file = Held(packed({"big": data}, zipfile.ZIP_DEFLATED))
    source = Archive(file).members["big"].data()
    source.verify()
    for offset in random.Random(1).sample(range(len(data)), 20):
        file.served = 0
        assert source.read(offset, 70_000) == data[offset : offset + 70_000]
        assert file.served < file.size / 4


def test_inflating_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(inflate, "_MOST_STATES", 8)
    monkeypatch.setattr(inflate, "_states", type(inflate._states)())
    source = Archive(Held(packed({"big": bytes(40 << 20)}, zipfile.ZIP_DEFLATED))).members["big"].data()
    tracemalloc.start()
    source.verify()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_the_fingerprint_follows_the_contents():
    first, same, other = (Archive(Held(packed({"a": data}))).fingerprint for data in (b"1", b"1", b"2"))
    assert first == same != other


def test_a_truncated_archive_says_so():
    with pytest.raises(FormatError, match=r"held\.zip: truncated"):
        Archive(Held(packed()[:-30]))


def test_another_compression_is_refused_with_the_way_out():
    with pytest.raises(FormatError, match="zip -0"):
        Archive(Held(packed(method=zipfile.ZIP_BZIP2)))


def test_a_huge_directory_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(limits, "INDEX_BYTES", 100)
    with pytest.raises(FormatError, match="over the limit"):
        Archive(Held(packed()))


@METHODS
@settings(max_examples=300)
@given(edits=st.lists(st.tuples(st.integers(0, 999), st.binary(min_size=1, max_size=4)), min_size=1, max_size=3))
def test_a_mutated_archive_gives_true_bytes_or_a_clear_error(method, edits):
    data = bytearray(packed(method=method, zip64=True))
    for place, patch in edits:
        place %= len(data)
        data[place : place + len(patch)] = patch
    try:
        for member in Archive(Held(data)).members.values():
            assert member.data().read() in CONTENTS.values() or not member.has_crc
    except CkptfsError as error:
        assert str(error).startswith("held.zip: ")


def described(members):
    return [[getattr(member, name) for name in member.__slots__ if name != "file"] for member in members]


def written(members, sink, alignment=1):
    out = ZipWriter(sink, alignment)
    for member in members:
        out.copy(member, "new/" + member.name)
    out.finish()


@settings(max_examples=300)
@given(st.booleans(), st.lists(st.tuples(st.integers(1, 330), st.integers(0, 255)), max_size=3))
def test_a_directory_that_is_read_from_its_bytes_is_what_zipfile_reads(is_large, mutations):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100 if is_large else zipfile.ZIP64_LIMIT)
        data = bytearray(packed(method=zipfile.ZIP_DEFLATED if len(mutations) % 2 else zipfile.ZIP_STORED, zip64=True))
    for back, value in mutations:
        data[-back] = value
    usual = directory.usual_directory(file := Held(bytes(data)), True)
    assert usual or mutations
    if usual:
        members, start, comment = archive_module._any_directory(file, True)
        assert (described(usual[0]), usual[1], b"") == (described(members), start, comment)


@METHODS
@pytest.mark.parametrize("alignment", [1, 64])
def test_small_members_are_copied_with_few_reads_to_the_same_bytes(tmp_path, monkeypatch, method, alignment):
    (tmp_path / "in.zip").write_bytes(packed(CONTENTS | {f"{n}": b"x" * n for n in range(100)}, method))
    archive = Archive(file := storage.open_file(str(tmp_path / "in.zip")))
    assert not archive.unaccounted
    written(archive.members.values(), unread := Collector(), alignment)
    reads, real = [], type(file).read_into
    monkeypatch.setattr(type(file), "read_into", lambda *arguments: reads.append(1) or real(*arguments))
    with disk.create(str(tmp_path / "out.zip")) as sink:
        written(archive.members.values(), sink, alignment)
    assert len(reads) == 1
    assert (tmp_path / "out.zip").read_bytes() == Concatenation(unread.parts).read()
