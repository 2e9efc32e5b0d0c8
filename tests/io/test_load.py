import os
import random
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from stored_models import (
    assert_chain_output,
    make_chain_model,
    make_graph,
    make_linear_model,
    make_model,
    make_weight,
    matches_linear_model,
    run_model,
    write_model,
)

from onnxweld.errors import OnnxweldError
from onnxweld.io import validation as wellformed
from onnxweld.io import wire
from onnxweld.io.load import list_weights_locations, load_model
from onnxweld.io.save import save_model
from onnxweld.io.skeleton import get_all_slots
from onnxweld.io.weights import FileTensor

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def get_load_error(source):
    with pytest.raises(OnnxweldError) as error_info:
        load_model(source)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


def read_initializer(loaded, name="w"):
    return loaded.graph.initializers[name].const_value.numpy()


def test_large_inline_tensors_are_memory_mapped(tmp_path):
    loaded = load_model(write_model(make_chain_model(), tmp_path / "m.onnx"))
    arrays = [slot.tensor.numpy() for slot in get_all_slots(loaded) if isinstance(slot.tensor, FileTensor)]
    np.testing.assert_array_equal(arrays, [make_weight(2), make_weight(1), make_weight(3)])
    assert not any(array.flags.owndata or array.flags.writeable for array in arrays)


@pytest.mark.parametrize("weights", [None, "w.bin"])
@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int64, bool, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (257, 255)])
def test_round_trip_preserves_element_type(tmp_path, dtype, shape, weights):
    array = np.random.default_rng(0).integers(-7, 7, shape).astype(dtype)
    proto = make_model([make_node("Identity", ["w"], ["y"])], initializers=[numpy_helper.from_array(array, "w")])
    loaded = load_model(write_model(proto, tmp_path / "m.onnx", weights))
    np.testing.assert_array_equal(read_initializer(loaded), array, strict=True)
    save_model(loaded, tmp_path / "out.onnx")
    saved = numpy_helper.to_array(onnx.load(tmp_path / "out.onnx").graph.initializer[0])
    np.testing.assert_array_equal(saved, array, strict=True)


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        (TensorProto.FLOAT16, np.ones(9001, np.float16)),
        (TensorProto.INT64, np.arange(20_000)),
        (TensorProto.DOUBLE, np.arange(3000.0)),
        (TensorProto.INT4, np.array([1, -2, 3]).astype(ml_dtypes.int4)),
        (TensorProto.COMPLEX64, np.array([1 + 2j], np.complex64)),
        (TensorProto.STRING, np.array([b"word"] * 9000, object)),
    ],
)
def test_typed_fields_are_read(tmp_path, dtype, data):
    tensor = helper.make_tensor("w", dtype, data.shape, data)
    path = write_model(make_model([make_node("Identity", ["w"], ["y"])], initializers=[tensor]), tmp_path / "m.onnx")
    save_model(load_model(path), path)
    np.testing.assert_array_equal(read_initializer(load_model(path)), data, strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapped_pages_are_released_with_array(tmp_path):
    def get_resident_megabytes():
        return int(Path("/proc/self/status").read_text().partition("RssFile:")[2].split()[0]) / 1024

    large_tensor = numpy_helper.from_array(np.ones(2**22, np.float32), "w")
    loaded = load_model(
        write_model(make_model([make_node("Identity", ["w"], ["y"])], initializers=[large_tensor]), tmp_path / "m.onnx")
    )
    array_slice = read_initializer(loaded)[1:]
    assert array_slice.min() == 1
    resident_before = get_resident_megabytes()
    if resident_before < 16:
        pytest.skip("the temporary directory is on a memory file system")
    del array_slice
    assert get_resident_megabytes() < resident_before - 12


@pytest.mark.parametrize("kind", ["proto", "ir", "ir with external weights", "loaded"])
def test_load_model_does_not_modify_source(tmp_path, kind):
    def serialize_source():
        return (source if kind == "proto" else ir.to_proto(source)).SerializeToString()

    source = make_chain_model()
    if kind == "ir":
        source = ir.from_proto(source)
    elif kind != "proto":
        path = write_model(source, tmp_path / "m.onnx", "w.bin")
        source = load_model(path) if kind == "loaded" else ir.load(path)
    before = serialize_source()

    loaded = load_model(source)
    for index, slot in enumerate(get_all_slots(loaded)):
        slot.tensor.name = f"renamed{index}"
    loaded.graph.initializers["w2"].name = "other"
    save_model(loaded, tmp_path / "out" / "m.onnx")
    loaded.graph.inputs[0].dtype = ir.DataType.INT8
    loaded.graph.node(0).op_type = "Gone"

    assert serialize_source() == before
    assert_chain_output(run_model(tmp_path / "out" / "m.onnx"))


def test_weights_in_memory_are_shared():
    source, array = ir.from_proto(make_linear_model()), make_weight(5)
    source.graph.initializers["w"].const_value = tensor = ir.Tensor(array)
    assert np.shares_memory(read_initializer(load_model(source)), array)
    assert tensor.name is None


def test_nodes_are_sorted():
    proto = make_model([make_node("Neg", ["a"], ["y"]), make_node("Abs", ["x"], ["a"])])
    for source in (proto, ir.from_proto(proto)):
        assert [node.op_type for node in load_model(source).graph] == ["Abs", "Neg"]


def test_long_chain_does_not_exceed_recursion_limit():
    nodes = [make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(3000))]
    assert load_model(make_model(nodes, ["v0"], ["v3000"])).graph.node(0).inputs[0].name == "v0"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (b"\x08\x0a", "not an ONNX model"),
        (make_linear_model().SerializeToString()[:9000], "truncated"),
        (make_linear_model().SerializeToString()[:-6], "truncated"),
    ],
    ids=["empty", "pointer", "page", "zip", "no graph", "truncated tensor", "truncated message"],
)
def test_invalid_file_error_names_path_and_cause(tmp_path, content, expected_message):
    (tmp_path / "m.onnx").write_bytes(content)
    message = get_load_error(tmp_path / "m.onnx")
    assert expected_message in message and "m.onnx" in message


def test_non_regular_file_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    assert "no such file" in get_load_error(tmp_path / "absent.onnx")
    assert "is a directory" in get_load_error(tmp_path)
    assert "not a regular file" in get_load_error(tmp_path / "pipe.onnx")


def test_corrupt_file_loads_or_raises_onnxweld_error(tmp_path):
    original, rng, rejected_count = make_chain_model().SerializeToString(), random.Random(0), 0
    structure = [*range(90), *range(len(original) - 90, len(original))]
    structure += [original.index(b"then_branch") + shift for shift in range(-90, 60)]
    for _ in range(400):
        damaged = bytearray(original)
        damaged[rng.choice(structure)] = rng.randrange(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            loaded = load_model(tmp_path / "m.onnx")
        except OnnxweldError:
            rejected_count += 1
        else:
            assert save_model(loaded, tmp_path / "out.onnx") > 0
            (tmp_path / "out.onnx").unlink()
    assert 100 < rejected_count < 400


def write_external_reference(tmp_path, **entries):
    path = write_model(make_linear_model(), tmp_path / "model" / "m.onnx", "w.bin")
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("entries", "expected_message"),
    [
        ({"location": "absent.bin"}, "'absent.bin' is missing"),
        ({"location": "."}, "is a directory"),
        ({"offset": 10**12}, "past the end"),
        ({"offset": 1000}, "past the end"),
        ({"offset": -4}, "invalid"),
        ({"offset": "many"}, "invalid"),
        ({"length": 8}, "does not fit its shape"),
    ],
)
def test_invalid_external_reference_is_rejected(tmp_path, entries, expected_message):
    assert expected_message in get_load_error(write_external_reference(tmp_path, **entries))


@pytest.mark.parametrize("location", ["../private.bin", "{tmp}/private.bin", "link.bin", "up/private.bin"])
def test_weights_outside_model_directory_are_rejected(tmp_path, location):
    (tmp_path / "private.bin").write_bytes(make_weight(9).tobytes())
    path = write_external_reference(tmp_path, location=location.format(tmp=tmp_path))
    path.with_name("link.bin").symlink_to(tmp_path / "private.bin")
    path.with_name("up").symlink_to(tmp_path)
    assert "outside the model's directory" in get_load_error(path)
    assert "outside the model's directory" in get_load_error(ir.load(path))


def test_non_utf8_location_is_rejected(tmp_path):
    path = write_external_reference(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"w.bin", b"w.\xffin"))
    assert "not UTF-8" in get_load_error(path)
    assert list_weights_locations(path) == set()


def test_overlapping_tensors_load_up_to_reuse_limit(tmp_path):
    def write_tied_model(count):
        entries = [{"key": "location", "value": "w.bin"}]
        header = {"data_type": TensorProto.FLOAT, "dims": [2], "data_location": TensorProto.EXTERNAL}
        tensors = [TensorProto(name=f"w{i}", external_data=entries, **header) for i in range(count)]
        return write_model(make_model([make_node("Abs", ["w1"], ["y"])], initializers=tensors), tmp_path / "m.onnx")

    np.float32([3, 4]).tofile(tmp_path / "w.bin")
    assert read_initializer(load_model(write_tied_model(24)), "w23").tolist() == [3, 4]
    assert "over 100 times its size" in get_load_error(write_tied_model(101))


def test_lfs_pointer_as_weights_file_is_rejected(tmp_path):
    path = write_external_reference(tmp_path)
    path.with_name("w.bin").write_bytes(LFS_POINTER)
    assert "'w.bin': it is a Git LFS pointer" in get_load_error(path)


def test_proto_with_external_data_is_rejected(tmp_path):
    assert "pass the model's path" in get_load_error(
        onnx.load(write_external_reference(tmp_path), load_external_data=False)
    )


@pytest.mark.parametrize("blob_directory", ["models--org--name/blobs", "blobs/ab"])
def test_hub_cache_symlinks_are_followed(tmp_path, blob_directory):
    blobs = write_model(make_linear_model(), tmp_path / blob_directory / "hash1", "hash2").parent
    snapshot = tmp_path / "models--org--name/snapshots/0123/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to(blobs / "hash1")
    (snapshot / "hash2").symlink_to(blobs / "hash2")
    save_model(load_model(snapshot / "m.onnx"), tmp_path / "out.onnx")
    assert matches_linear_model(tmp_path / "out.onnx", 1)


def test_one_file_per_tensor_does_not_exhaust_descriptors(tmp_path):
    tensors = [numpy_helper.from_array(np.full(4, i, np.float32), f"w{i}") for i in range(300)]
    proto = make_model([make_node("Sum", [tensor.name for tensor in tensors], ["y"])], initializers=tensors)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    before = len(list(Path("/dev/fd").iterdir()))
    loaded = load_model(tmp_path / "m.onnx")
    assert len(list(Path("/dev/fd").iterdir())) < before + 150
    assert [read_initializer(loaded, f"w{i}")[0] for i in range(300)] == list(range(300))


def test_file_modified_after_loading_is_detected(tmp_path):
    loaded = load_model(write_model(make_linear_model(), tmp_path / "m.onnx"))
    (tmp_path / "m.onnx").write_bytes(b"short")
    with pytest.raises(OnnxweldError, match="was changed"):
        read_initializer(loaded)


def make_function_call_model(*bodies):
    """Build a model that calls f0, where function i calls the functions whose indices are in `bodies[i]`."""

    def make_function(index, callees):
        nodes = [make_node(f"f{callee}", ["x"], [f"t{i}"], domain="local") for i, callee in enumerate(callees)]
        return helper.make_function("local", f"f{index}", ["x"], ["y"], [*nodes, make_node("Abs", ["x"], ["y"])], [])

    functions = [make_function(*entry) for entry in enumerate(bodies)]
    return make_model([make_node("f0", ["x"], ["y"], domain="local")], functions=functions)


def make_nested_model(depth):
    proto = make_model([make_node("Abs", ["x"], ["y"])])
    innermost = proto.graph
    for level in range(depth):
        attribute = innermost.node[0].attribute.add(name="body", type=onnx.AttributeProto.GRAPH)
        attribute.g.CopyFrom(make_graph([make_node("Abs", ["x"], [f"y{level}"])], [], [f"y{level}"]))
        innermost = attribute.g
    return proto


def make_initializer_model(tensor):
    return make_model([make_node("Identity", ["w"], ["y"])], initializers=[tensor])


def make_sparse_model():
    proto = make_linear_model()
    proto.graph.sparse_initializer.add().values.name = "s"
    return proto


MALFORMED = {
    "has a cycle": make_model([make_node("Add", ["x", "y"], ["a"]), make_node("Neg", ["a"], ["y"])]),
    "reads 'gh\\x1bost', which nothing defines": make_model([make_node("Add", ["x", "gh\x1bost"], ["y"])]),
    "defines output 'y'": make_model([make_node("Neg", ["x"], ["z"])]),
    "'y' is defined twice": make_model([make_node("Neg", ["x"], ["y"]), make_node("Abs", ["x"], ["y"])]),
    "is recursive": make_function_call_model([1], [0]),
    "more than 64 deep": make_function_call_model(*([i + 1] for i in range(70)), []),
    "more than 1,000,000 nodes": make_function_call_model(*([i + 1, i + 1] for i in range(40)), []),
    "nested more than 24 deep": make_nested_model(25),
    "nested": make_nested_model(40),
    "does not fit its shape [1099511627776]": make_initializer_model(
        TensorProto(name="w", data_type=1, dims=[2**40], raw_data=b"1")
    ),
    "does not fit its shape [2]": make_initializer_model(
        TensorProto(name="w", data_type=1, dims=[2], raw_data=bytes(20_000))
    ),
    "negative dimension": make_initializer_model(TensorProto(name="w", data_type=1, dims=[-1])),
    "unknown element type 99": make_initializer_model(TensorProto(name="w", data_type=99)),
    "is sparse": make_sparse_model(),
    "unknown element type 0": make_model([make_node("Constant", [], ["y"], value=TensorProto())]),
    "list of tensors": make_model(
        [make_node("Odd", [], ["y"], all=[TensorProto(external_data=[{"key": "location"}])])]
    ),
}


@pytest.mark.parametrize("expected_message", MALFORMED)
def test_malformed_graph_is_rejected(tmp_path, expected_message):
    assert expected_message in get_load_error(MALFORMED[expected_message])
    assert expected_message in get_load_error(write_model(MALFORMED[expected_message], tmp_path / "m.onnx"))


def test_graphs_at_depth_limits_load(tmp_path):
    assert (
        len(list(load_model(write_model(make_nested_model(wellformed.MAX_NESTING), tmp_path / "m.onnx")).graphs()))
        == 25
    )
    assert (
        len(load_model(make_function_call_model(*([i + 1] for i in range(63)), [])).functions)
        == wellformed.MAX_CALL_DEPTH
    )


def test_excess_fields_are_rejected_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "_MAX_FIELDS", 1000)
    assert "more than 1,000 entries" in get_load_error(
        write_model(make_model([onnx.NodeProto()] * 9000), tmp_path / "m.onnx")
    )
