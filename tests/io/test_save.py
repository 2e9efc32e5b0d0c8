import os
import resource
import shutil
import signal
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from stored_models import (
    assert_chain_output,
    make_chain_model,
    make_linear_model,
    make_weight,
    matches_linear_model,
    run_model,
    write_model,
)

from onnxweld.errors import OnnxweldError
from onnxweld.io import save
from onnxweld.io.load import load_model
from onnxweld.io.save import compute_model_size, save_model


@pytest.fixture
def force_external_data(monkeypatch):
    """Treat every model as larger than 2 GB."""
    monkeypatch.setattr(save, "_INLINE_LIMIT", 0)


@pytest.fixture(params=[["m.onnx"], ["m.onnx", "m.onnx_data"]], ids=["inline", "external"])
def output_filenames(request):
    """The file names of the output m.onnx, with inline or external weights."""
    if len(request.param) == 2:
        request.getfixturevalue("force_external_data")
    return request.param


def list_filenames(directory):
    return sorted(file.name for file in directory.iterdir())


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def make_lazy_model(evaluate):
    """Build the linear model with both initializers computed lazily by `evaluate`."""
    model = load_model(make_linear_model())
    for value in model.graph.initializers.values():
        tensor = value.const_value
        value.const_value = ir.LazyTensor(lambda tensor=tensor: evaluate(tensor), tensor.dtype, tensor.shape)
    return model


@pytest.mark.parametrize("load", [load_model, ir.load])
def test_output_is_relocatable_and_independent_of_input(tmp_path, output_filenames, load):
    source = write_model(make_chain_model(), tmp_path / "in" / "m.onnx", "weights.bin")
    size = save_model(load(source), tmp_path / "out" / "m.onnx")
    shutil.rmtree(source.parent)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert list_filenames(moved) == output_filenames
    assert size == sum(map(len, read_files(moved).values()))
    onnx.checker.check_model(add_dynamic_shapes(onnx.load(moved / "m.onnx")))
    assert_chain_output(run_model(moved / "m.onnx"))


def add_dynamic_shapes(proto):
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim.add()
    return proto


def test_encoding_matches_protobuf_serialization(tmp_path):
    model = load_model(write_model(make_chain_model(), tmp_path / "in.onnx"))
    assert save_model(model, tmp_path / "m.onnx") == compute_model_size(model)
    assert (tmp_path / "m.onnx").read_bytes() == ir.to_proto(model).SerializeToString()


def test_saving_is_deterministic(tmp_path, output_filenames):
    save_model(load_model(make_linear_model()), tmp_path / "m.onnx")
    first = read_files(tmp_path)
    save_model(load_model(make_linear_model(2)), tmp_path / "m.onnx")
    assert list_filenames(tmp_path) == output_filenames and matches_linear_model(tmp_path / "m.onnx", 2)
    save_model(load_model(make_linear_model()), tmp_path / "m.onnx")
    assert read_files(tmp_path) == first


@pytest.mark.parametrize("weights", [None, "m.onnx.data", "m.onnx_data"])
def test_output_can_overwrite_input(tmp_path, output_filenames, weights):
    path = write_model(make_linear_model(), tmp_path / "m.onnx", weights)
    model = load_model(path)
    save_model(model, path)
    assert list_filenames(tmp_path) == output_filenames and matches_linear_model(path, 1)
    np.testing.assert_array_equal(model.graph.initializers["w"].const_value.numpy(), make_weight(1))


def test_weights_file_with_unrelated_name_is_preserved(tmp_path, output_filenames):
    path = write_model(make_linear_model(), tmp_path / "m.onnx", "checkpoint.bin")
    save_model(load_model(path), path)
    assert list_filenames(tmp_path) == ["checkpoint.bin", *output_filenames]


@pytest.mark.parametrize("back_up", [shutil.copy, shutil.move])
@pytest.mark.parametrize("weights", ["m.onnx.data", "m.onnx_data"])
def test_weights_referenced_by_another_model_are_preserved(tmp_path, output_filenames, back_up, weights):
    back_up(write_model(make_linear_model(1), tmp_path / "m.onnx", weights), tmp_path / "backup")
    for seed in (2, 3, 4):
        save_model(load_model(make_linear_model(seed)), tmp_path / "m.onnx")
        assert matches_linear_model(tmp_path / "m.onnx", seed) and matches_linear_model(tmp_path / "backup", 1)
        assert len(list_filenames(tmp_path)) == 2 + len(output_filenames)


def test_saving_works_without_hard_links(tmp_path, force_external_data, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "hardlink_to", raise_permission_error)
    for seed in (1, 2, 3):
        save_model(load_model(make_linear_model(seed)), tmp_path / "m.onnx")
        assert matches_linear_model(tmp_path / "m.onnx", seed) and len(list_filenames(tmp_path)) == 2


def test_permissions_follow_umask_or_replaced_file(tmp_path, output_filenames):
    def get_file_modes():
        return {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}

    umask = os.umask(0o022)
    try:
        save_model(load_model(make_linear_model()), tmp_path / "m.onnx")
        assert get_file_modes() == {0o644}
        (tmp_path / "m.onnx").chmod(0o600)
        save_model(load_model(make_linear_model()), tmp_path / "m.onnx")
        assert get_file_modes() == {0o600}
    finally:
        os.umask(umask)


def test_lazy_tensors_are_evaluated_once_in_order_and_released(tmp_path, output_filenames):
    evaluated = {}

    def evaluate(tensor):
        assert tensor.name not in evaluated and all(array_reference() is None for array_reference in evaluated.values())
        array = np.asfortranarray(tensor.numpy().copy())
        evaluated[tensor.name] = weakref.ref(array)
        return ir.Tensor(array)

    model = make_lazy_model(evaluate)
    assert compute_model_size(model) > make_weight(1).nbytes and not evaluated
    save_model(model, tmp_path / "m.onnx")
    assert list(evaluated) == ["w", "b"] and matches_linear_model(tmp_path / "m.onnx", 1)


@pytest.mark.parametrize("count", [3, 40_001])
def test_packed_tensors_are_written(tmp_path, output_filenames, count):
    array = (np.arange(count) % 15 - 7).astype(ml_dtypes.int4)
    packed = ir.PackedTensor(np.frombuffer(ir.Tensor(array).tobytes(), np.uint8), ir.DataType.INT4, shape=[count])
    model = load_model(make_linear_model())
    model.graph.initializers["w"].const_value = ir.LazyTensor(lambda: packed, packed.dtype, packed.shape)
    model.graph.initializers["b"].const_value = ir.Tensor(array)
    save_model(model, tmp_path / "m.onnx")
    saved = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer]
    np.testing.assert_array_equal(saved, [array, array])


def test_lazy_tensor_with_wrong_size_is_rejected(tmp_path, output_filenames):
    with pytest.raises(ValueError, match="produced 4 bytes"):
        save_model(make_lazy_model(lambda _: ir.tensor([1.0])), tmp_path / "m.onnx")
    assert list_filenames(tmp_path) == []


def test_sigint_preserves_previous_output(tmp_path, output_filenames):
    def interrupt_at_bias(tensor):
        if tensor.name == "b":
            signal.raise_signal(signal.SIGINT)
        return tensor

    save_model(load_model(make_linear_model(2)), tmp_path / "m.onnx")
    before, handler = read_files(tmp_path), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            save_model(make_lazy_model(interrupt_at_bias), tmp_path / "m.onnx")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert read_files(tmp_path) == before


def run_in_child_process(action):
    """Run `action` in a forked process, and return its exit code."""
    if (child := os.fork()) == 0:
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_full_disk_preserves_previous_output(tmp_path, output_filenames):
    def save_on_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(OnnxweldError, match=r"cannot write .*m\.onnx: file too large"):
            save_model(load_model(make_linear_model(2)), tmp_path / "m.onnx")

    save_model(load_model(make_linear_model(1)), tmp_path / "m.onnx")
    before = read_files(tmp_path)
    assert run_in_child_process(save_on_a_full_disk) == 0
    assert read_files(tmp_path) == before


def test_sigkill_at_any_step_leaves_valid_model(tmp_path, output_filenames):
    path, old, new = tmp_path / "m.onnx", load_model(make_linear_model(1)), load_model(make_linear_model(2))
    # Shift the weight's offset, so that the old graph is invalid with the new weights file.
    padding = ir.val("padding", const_value=ir.Tensor(make_weight(7)))
    for value in (padding, new.graph.initializers.pop("w")):
        new.graph.register_initializer(value)

    def save_until(step):
        remaining = iter(range(step))

        def kill_after_step_limit(operation):
            def run_or_kill(*arguments):
                if next(remaining, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
                return operation(*arguments)

            return run_or_kill

        save.write_tensor_data, os.fsync = (
            kill_after_step_limit(save.write_tensor_data),
            kill_after_step_limit(os.fsync),
        )
        for name in ("replace", "hardlink_to", "unlink"):
            setattr(Path, name, kill_after_step_limit(getattr(Path, name)))
        save_model(new, path)

    surviving_seeds = set()
    for step in range(30):
        save_model(old, path)
        assert list_filenames(tmp_path) == output_filenames  # the killed process's temporary files are removed
        status = run_in_child_process(lambda step=step: save_until(step))
        if status == 0:
            break
        assert status == -signal.SIGKILL
        (seed,) = (seed for seed in (1, 2) if matches_linear_model(path, seed))
        surviving_seeds.add(seed)
    assert status == 0 and surviving_seeds == {1, 2}


def test_unwritable_output_path_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OnnxweldError, match="not a regular file"):
        save_model(load_model(make_linear_model()), tmp_path)
    with pytest.raises(OnnxweldError, match="cannot write"):
        save_model(load_model(make_linear_model()), tmp_path / "file" / "m.onnx")
