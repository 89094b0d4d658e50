import os
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest

from ckptfs import formats
from ckptfs.errors import Damaged, FormatError, Refused, UsageError
from ckptfs.formats.interface import Options
from ckptfs.formats.pytorch.dtypes import BY_NAME
from ckptfs.tensors.arrays import to_array
from ckptfs.tensors.convert import numpy_dtype
from tests.support import safetensors_oracle
from tests.support.direct import arrays, commit, create, opened, review
from tests.support.tf_oracle import bits
from tests.support.torch_oracle import as_array, load, load_object, save

ONES = np.ones(3, np.float32)
BOTH_FORMATS = pytest.mark.parametrize("legacy", [False, True])


def of_every_dtype():
    chance = np.random.default_rng(0)
    return {
        name: chance.integers(0, 2 if name == "bool" else 256, 6 * dtype.itemsize, np.uint8)
        .view(numpy_dtype(dtype))
        .reshape(2, 3)
        for name, dtype in BY_NAME.items()
    } | {"scalar": np.float32(2), "empty": np.zeros((0, 3), np.int16)}


def repack(path, change=lambda name, data: data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", method) as new:
        for name in sorted(members, reverse=True):
            if members[name] is not None:
                new.writestr(name, members[name])


def test_every_dtype_reads_bit_for_bit(tmp_path):
    assert bits(arrays(save(tmp_path / "a.pt", of_every_dtype()))) == bits(of_every_dtype())


@pytest.mark.parametrize("mmap", [False, True])
def test_a_created_file_loads_bit_for_bit(tmp_path, mmap):
    path = create(tmp_path / "a.pt", {f"enc/{name}": value for name, value in of_every_dtype().items()})
    loaded = {key: as_array(tensor) for key, tensor in load_object(path, mmap=mmap).items()}
    assert bits(loaded) == bits({f"enc.{name}": value for name, value in of_every_dtype().items()})


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [({"a/s": np.array([b"x"])}, "a/s: .* cannot hold string"), ({"a/b": ONES, "a.b": ONES}, "a.b: two tensors")],
)
def test_what_a_file_cannot_hold_is_refused_by_name(tmp_path, tensors, reason):
    with pytest.raises(Refused, match=reason):
        create(tmp_path / "a.pt", tensors)


@BOTH_FORMATS
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_views_read_as_torch_shows_them(torch, saved, legacy, protocol):
    base, turning = torch.randn(4, 6), torch.randn(3, 2, dtype=torch.complex64)
    views = {
        "transposed": base.T,
        "rows": base[1:3],
        "stepped": base[::2, 1::3],
        "element": base[2, 3],
        "expanded": base[0].expand(3, 6),
        "windows": base.view(-1).unfold(0, 4, 2),
        "none": base[:0],
        "parameter": torch.nn.Parameter(base),
        "conj": turning.conj().T,
        "neg": torch._neg_view(base.bfloat16()),
        "both": torch._neg_view(turning).conj(),
        "negative_integers": torch._neg_view(torch.arange(3)),
    }
    expected = bits({key: as_array(tensor) for key, tensor in views.items()})
    assert bits(arrays(saved(views, legacy=legacy, pickle_protocol=protocol))) == expected


def test_keys_positions_and_dots_become_paths(torch, saved):
    t = torch.ones(1)
    path = saved({"m": {"a.b": t, "": t, "x/y": t}, 3: [t, "text", (t,)], (1, "k"): t, None: t})
    assert list(opened(path).tensors) == ["m/a/b", "m/%", "m/x%2Fy", "3/0", "3/2/0", "(1, 'k')", "None"]
    assert list(opened(saved({"m": {"a/b": t}})).tensors) == ["m/a/b"]
    assert list(opened(saved(t)).tensors) == ["tensor"]
    assert not opened(saved({"epoch": 1})).tensors


def test_raw_keys_are_not_split_at_dots(torch, saved):
    location = formats.locate(str(saved({"m": {"a.b": torch.ones(1)}})))
    assert list(formats.open_checkpoint(location, Options(raw=True)).tensors) == ["m/a.b"]


def test_tensors_whose_keys_read_alike_are_all_shown(torch, saved):
    a, b, c, d = map(torch.tensor, range(4))
    path = saved({"a.1": a, "a": {1: b, "1": c}, "a.1~2": d})
    shown = {name: to_array(tensor).item() for name, tensor in opened(path).tensors.items()}
    assert shown == {"a/1": 0, "a/1~3": 1, "a/1~4": 2, "a/1~2": 3}
    assert "shown at another path" in review(path, delete=["a/1"]).warnings[0]


def test_a_whole_pickled_module_has_the_names_of_its_state_dict(saved, network):
    model = network()
    assert bits(arrays(saved(model))) == bits({key: as_array(value) for key, value in model.state_dict().items()})


@pytest.mark.filterwarnings("ignore")
def test_what_no_array_shows_truly_is_opaque_and_can_be_moved(torch, saved, tmp_path):
    dense, scales = torch.eye(3), torch.tensor([0.1, 0.2, 0.3])
    values = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "q": torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
        "q2": torch.quantize_per_tensor(dense * 2, 1.0, 0, torch.qint8),
        "channels": torch.quantize_per_channel(dense, scales, torch.zeros(3, dtype=torch.int64), 0, torch.quint8),
        "meta": torch.empty(3, 3, device="meta"),
        "half": dense.to(torch.complex32),
    }
    path = saved(values)
    before = opened(path).tensors
    assert {(tensor.dtype.kind, tensor.shape) for tensor in before.values()} == {("opaque", (3, 3))}
    assert not before["q"].same_as(before["q2"])
    with pytest.raises(Refused, match="coo: a torch_sparse value"):
        formats.for_output("a.pt", None).create(formats.locate(str(path)), {("coo",): before["coo"]})
    commit(path, move={name: f"moved/{name}" for name in values if name != "q2"}, delete=["q2"])
    assert all(tensor.same_as(before[name[6:]]) for name, tensor in opened(path).tensors.items())
    loaded = load_object(path)
    assert torch.equal(loaded["moved.csr"].to_dense(), dense)
    assert torch.equal(loaded["moved.channels"].dequantize(), values["channels"].dequantize())


def test_a_big_endian_file_is_read_and_written_in_its_order(torch, saved):
    path = saved({"a": torch.arange(3.0), "b": torch.arange(3.0)})

    def swap(name, data):
        if "/data/" in name:
            return np.frombuffer(data, np.float32).byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    repack(path, swap)
    assert bits(arrays(path)) == bits(load(path))
    commit(path, put={"b": ONES})
    assert {key: value.tolist() for key, value in load(path).items()} == {"a": [0, 1, 2], "b": [1, 1, 1]}


def test_a_file_that_was_zipped_again_with_compression_works(saved, training):
    path = saved(training)
    expected = load(path)
    repack(path, method=zipfile.ZIP_DEFLATED)
    assert bits(arrays(path)) == bits(expected)
    commit(path, put={"model/head/bias": ONES})
    assert bits(load(path)) == bits(expected | {"model.head.bias": ONES})


def test_a_file_without_checksums_works(torch, saved):
    torch.serialization.set_crc32_options(False)
    try:
        path, other = saved({"a": torch.ones(3), "b": torch.ones(3)}), saved({"a": torch.zeros(3)}, "other.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert arrays(other)["a"].tolist() == [0, 0, 0]
    commit(path, put={"b": ONES * 2})
    assert bits(arrays(path)) == bits(load(path)) == bits({"a": ONES, "b": ONES * 2})


@pytest.mark.parametrize("kind", ["zip", "legacy", "no checksums"])
def test_the_fingerprint_changes_with_the_values(torch, saved, kind):
    torch.serialization.set_crc32_options(kind != "no checksums")
    try:
        path = saved({"a": torch.ones(3)}, legacy=kind == "legacy")
        os.utime(path, (1, 1))
        first, again = opened(path).fingerprint, opened(path).fingerprint
        saved({"a": torch.zeros(3)}, legacy=kind == "legacy")
    finally:
        torch.serialization.set_crc32_options(True)
    assert first == again != opened(path).fingerprint


def test_a_damaged_tensor_stays_damaged_until_it_is_replaced(torch, saved):
    path = saved({"bad": torch.full((4,), 0x41, dtype=torch.uint8), "good": torch.ones(3)})
    path.write_bytes(path.read_bytes().replace(b"AAAA", b"AABA"))
    unchecked = formats.open_checkpoint(formats.locate(str(path)), Options(verify=False))
    assert to_array(unchecked.tensors["bad"]).tobytes() == b"AABA"
    commit(path, move={"bad": "moved"}, put={"copy": "bad"})
    for name in ("moved", "copy"):
        with pytest.raises(Damaged, match=f"^{name}: fails its checksum"):
            opened(path).tensors[name].data.read(0, 1)
    commit(path, put={"moved": ONES}, delete=["copy"])
    assert bits(arrays(path)) == bits(load(path)) == bits({"moved": ONES, "good": ONES})


def test_a_view_of_a_damaged_storage_can_be_deleted_without_blessing_the_rest(torch, saved):
    base = torch.full((4,), 0x41, dtype=torch.uint8)
    path = saved({"a": base[:2], "b": base[2:]})
    path.write_bytes(path.read_bytes().replace(b"AAAA", b"AABA"))
    commit(path, delete=["a"])
    with pytest.raises(Damaged):
        arrays(path)


def test_a_missing_storage_spoils_only_its_tensor(torch, saved):
    path = saved({"lost": torch.ones(3), "kept": torch.ones(3)})
    repack(path, lambda name, data: None if name.endswith("data/0") else data)
    assert "1 storage lost" in opened(path).damage[0]
    commit(path, move={"lost": "moved"})
    with pytest.raises(Damaged, match=r"^moved: its storage is missing"):
        arrays(path)
    commit(path, delete=["moved"])
    assert list(load(path)) == ["kept"]


@pytest.mark.parametrize(("legacy", "size"), [(False, 200), (False, -30), (True, 200)])
def test_a_truncated_file_says_so(saved, training, legacy, size):
    path = saved(training, legacy=legacy)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(FormatError, match=r"model\.pt: .*truncated"):
        opened(path)


def test_a_legacy_file_cut_short_in_its_data_still_lists(saved, training, tmp_path):
    path = saved(training, legacy=True)
    path.write_bytes(path.read_bytes()[:-2])
    assert "truncated" in opened(path).damage[0]
    with pytest.raises(Damaged, match="truncated"):
        commit(path, to=tmp_path / "new.pt")


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused_with_the_way_out(torch, tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(str(tmp_path / "script.pt"))
    with pytest.raises(Refused, match=r"TorchScript.*state_dict"):
        opened(tmp_path / "script.pt")


def test_the_tar_format_is_refused_with_the_way_out(tmp_path):
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        archive.addfile(tarfile.TarInfo("sys_info"))
    with pytest.raises(FormatError, match="save it again"):
        opened(tmp_path / "old.pth")


def test_a_legacy_file_is_written_only_as_a_new_zip(saved, network, tmp_path):
    model = network()
    path = saved(model, legacy=True)
    with pytest.raises(Refused, match="--to"):
        commit(path, put={"head/bias": ONES})
    commit(path, to=tmp_path / "new.pt", put={"head/bias": ONES})
    loaded = load_object(tmp_path / "new.pt", weights_only=False, mmap=True)
    assert loaded.head.bias.tolist() == [1, 1, 1]
    assert loaded.head.weight.equal(model.head.weight)


@BOTH_FORMATS
def test_a_directory_names_its_one_file_or_its_model(torch, saved, tmp_path, legacy):
    only = saved({"a": torch.ones(1)}, "last.pth", legacy)
    assert formats.locate(str(tmp_path)) == formats.locate(str(only))
    saved({}, "training_args.bin")
    with pytest.raises(UsageError, match="Name one of"):
        formats.locate(str(tmp_path))
    saved({}, "pytorch_model.bin", legacy)
    assert formats.locate(str(tmp_path)).anchor == "pytorch_model.bin"
    safetensors_oracle.save(tmp_path / "model.safetensors", {"a": ONES})
    assert formats.locate(str(tmp_path)).anchor == "model.safetensors"


def test_listing_and_renaming_import_neither_torch_nor_numpy(saved, training):
    program = """if True:
        import sys
        from ckptfs import formats
        from ckptfs.tensors.changes import Change
        checkpoint = formats.open_checkpoint(formats.locate(sys.argv[1]))
        checkpoint.review([Change("renamed", "b", "model/head/bias", checkpoint.tensors["model/head/bias"])])
        print(sorted({"torch", "numpy"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", program, saved(training)], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("case", "count"),
    [
        ("torch-zip-mnist", 20),
        ("torch-zip-nested-checkpoint", 5),
        ("torch-zip-all-dtypes", 12),
        ("torch-zip-fortran-strides", 1),
        ("torch-legacy-shared-storage", 2),
    ],
)
def test_a_real_file_reads_as_torch_reads_it_and_loads_after_an_edit(corpus, case, count):
    path = formats.locate(str(corpus(case))).name
    expected, tensors = load(path), opened(path).tensors
    assert len(expected) == count
    assert bits(arrays(path)) == bits(expected)
    first, to = next(iter(tensors)), path + ".new.pt" if "legacy" in case else None
    commit(path, to=to, put={first: ONES})
    assert bits(load(to or path)) == bits(expected | {tensors[first].key: ONES})
    assert load_object(to or path, mmap=True)
