import os
import pickle
import random
from collections import OrderedDict
from contextlib import closing, suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8convert import Fp8ConvertError
from fp8convert.storage.listing import read_listing
from fp8convert.storage.sources import locate
from fp8convert.storage.trainers.pickles import parsing, unpickle
from tests.checkpoints import assert_refused, decoder, gaussian

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(), inner).map(OrderedDict)
    ),
    max_leaves=12,
)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@given(PLAIN, st.sampled_from([2, 3, 4, 5]))
def test_plain_data_is_read_as_python_reads_it(value, protocol):
    data = pickle.dumps([value, value], protocol)
    assert unpickle(data, "it") == (pickle.loads(data), len(data))


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("form", ["zip", "legacy", "verl", "metadata"])
def test_a_name_outside_the_allow_list_is_refused_and_not_run(form, protocol, tmp_path, dst):
    (src := tmp_path / "src").mkdir()
    state = decoder() | {"extra": MakesFolder(tmp_path / "ran")}
    if form == "metadata":
        (src / "__0_0.distcp").touch()
        (src / ".metadata").write_bytes(pickle.dumps(state["extra"], protocol))
    else:
        path = src / ("model_world_size_1_rank_0.pt" if form == "verl" else "pytorch_model.bin")
        zipped = form != "legacy"
        torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_refused(src, dst, "names posix.mkdir, which is not on the allow-list")
    assert not (tmp_path / "ran").exists()


def test_a_name_that_utf8_cannot_hold_is_refused(tmp_path, dst):
    torch.save(decoder() | {"model.\ud800": gaussian(2)}, tmp_path / "model.pt")
    assert_refused(tmp_path / "model.pt", dst, "model.pt is damaged")


def test_an_allowed_name_is_not_called_either():
    call, _ = unpickle(b"\x80\x02cbuiltins\ngetattr\n(K\x01\x8c\x04realtR.", "it")
    assert (call.name, call.arguments) == ("getattr", (1, "real"))


def test_sizes_and_depths_that_a_pickle_claims_cost_nothing():
    assert unpickle(b"\x80\x02Nr\xff\xff\xff\xff.", "it")[0] is None
    assert len(unpickle(b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "it")[0]) == 1
    with pytest.raises(Fp8ConvertError, match="it is damaged"), parsing("it"):
        unpickle(b"\x80\x02X\xff\xff\xff\xffab.", "it")


@pytest.mark.parametrize(
    ("kind", "name", "reach"),
    [
        ("dcp-app", ".metadata", None),
        ("dcp-columns", "__0_0.distcp", 1500),
        ("verl-replicas", "model_world_size_3_rank_0.pt", 3000),
        ("verl-sharded-tensors", "model_world_size_3_rank_0.pt", 3000),
        ("safetensors-rows", "shard-00002-model-00001-of-00001.safetensors", 1000),
        (None, "pytorch_model.bin", None),
    ],
)
def test_damage_gives_our_error_or_tensors_that_can_be_read(kind, name, reach, saved, tmp_path):
    path = (saved(kind) if kind else tmp_path) / name
    if not kind:
        torch.save({"a": gaussian(3, 4).T, "b": gaussian(4)}, path)
    good, rng = path.read_bytes(), random.Random(0)
    for _ in range(40):
        at = rng.randrange(reach or len(good))
        with path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), rng.randbytes(1), at)
            with suppress(Fp8ConvertError):
                files = locate(path.parent)
                for shard in read_listing(files).shards:
                    with closing(files.open(shard)) as reader:
                        reader.read(min(files.sizes[shard], 200_000))
            os.pwrite(file.fileno(), good[at : at + 1], at)
