"""Leaves a large checkpoint's weights on disk. Each is read, in fp32, only while its module runs."""

import json
import math
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.assets.weight_files import list_weight_files
from onnxweld.graph.nodes import F32, Array
from onnxweld.io.weights import FileTensor, MappedFile, WeightsFile
from onnxweld.runtime.session import fits_in_memory

_MIN_OFFLOADED_ELEMENTS = 1 << 20
_SAMPLE_LENGTH = 512  # elements in each range that is compared to detect a weight that transformers rearranged
_SAMPLE_COUNT = 5
_ONNX_TYPES = {
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.float16: ir.DataType.FLOAT16,
    torch.float32: ir.DataType.FLOAT,
}
_TORCH_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}  # by their safetensors name


def is_large_checkpoint(assets: ModelAssets) -> bool:
    """Return whether the checkpoint is too large to be held in fp32 beside a runtime that has loaded it."""
    return not fits_in_memory(3 * sum(path.stat().st_size for path in _get_weight_paths(assets)))


def get_file_dtype(assets: ModelAssets) -> torch.dtype:
    """Return the floating-point type of most of the checkpoint's elements, which config.json may misstate."""
    element_counts: Counter[torch.dtype] = Counter()
    for _, dtype, tensor in _iter_file_tensors(assets):
        element_counts[dtype] += tensor.size
    return max(element_counts, key=element_counts.__getitem__, default=torch.float32)


class OffloadedWeights:
    """Replaces each large weight of a model with a NaN placeholder of its shape, except while its module runs."""

    def __init__(self) -> None:
        self._tensors: dict[int, ir.TensorProtocol] = {}  # by the address of the placeholder
        self.is_tracing = False

    def offload_to_temporary_file(self, weight: torch.Tensor) -> None:
        """Offload a `weight` that no checkpoint file holds, if it is large. `offload_model` must follow."""
        if _is_large_weight(weight):
            self._replace_with_placeholder(weight, _write_temporary_tensor(weight.data))

    def offload_model(self, model: torch.nn.Module, assets: ModelAssets, *, is_modified: bool = False) -> None:
        """Offload the large weights of `model`, and convert the others to fp32.

        `model` was loaded from `assets` in the type of its files, which maps them without reading them. If it
        `is_modified` since, each weight is compared with its file in full rather than by samples.
        """
        tensors_by_shape = defaultdict(list)
        for name, _, file_tensor in _iter_file_tensors(assets):
            tensors_by_shape[file_tensor.shape.numpy()].append((name, file_tensor))
        for name, weight in model.named_parameters():
            if weight.dtype not in _ONNX_TYPES or weight.data_ptr() in self._tensors:
                continue
            compares_all = is_modified or not _is_large_weight(weight)
            tensor = _find_file_tensor(name, weight.data, tensors_by_shape[tuple(weight.shape)], compares_all)
            if _is_large_weight(weight):
                self._replace_with_placeholder(weight, tensor or _write_temporary_tensor(weight.data))
            elif tensor:  # loading rounded it if its file type is wider than that of the other weights
                weight.data = torch.from_numpy(_read_as_fp32(tensor))
        self._register_hooks(model)
        model.float()

    def get_tensor(self, weight: torch.Tensor, name: str | None) -> ir.TensorProtocol:
        """Return `weight` as a graph initializer: a view of it, or a lazy tensor if it is offloaded."""
        if (tensor := self._tensors.get(weight.data_ptr())) is None:
            return ir.Tensor(weight.detach().numpy(), name=name)
        return ir.LazyTensor(lambda: ir.tensor(_read_as_fp32(tensor)), F32, ir.Shape(weight.shape), name=name)

    @contextmanager
    def keep_placeholders(self) -> Iterator[None]:
        """Suspend loading while an exporter traces the model, since it identifies weights by their placeholders."""
        self.is_tracing = True
        try:
            yield
        finally:
            self.is_tracing = False

    def _replace_with_placeholder(self, weight: torch.Tensor, tensor: ir.TensorProtocol) -> None:
        weight.data = torch.full((1,), torch.nan).expand(weight.shape)
        self._tensors[weight.data_ptr()] = tensor

    def _register_hooks(self, module: torch.nn.Module) -> None:
        # A PEFT layer may read the weight of its `base_layer` without calling that.
        is_adapter_layer = hasattr(module, "base_layer") and hasattr(module, "merge")
        for weight in module.parameters(recurse=is_adapter_layer):
            if weight.data_ptr() in self._tensors:
                module.register_forward_pre_hook(partial(self._load_weight, weight, self._tensors[weight.data_ptr()]))
                module.register_forward_hook(partial(self._unload_weight, weight, weight.data), always_call=True)
        for child in () if is_adapter_layer else module.children():
            self._register_hooks(child)

    def _load_weight(self, weight: torch.Tensor, tensor: ir.TensorProtocol, *_: object) -> None:
        if not self.is_tracing:
            weight.data = torch.from_numpy(_read_as_fp32(tensor))

    def _unload_weight(self, weight: torch.Tensor, placeholder: torch.Tensor, *_: object) -> None:
        if not self.is_tracing:
            weight.data = placeholder


def _is_large_weight(weight: torch.Tensor) -> bool:
    return bool(weight.numel() >= _MIN_OFFLOADED_ELEMENTS)


def _read_as_fp32(tensor: ir.TensorProtocol) -> Array:
    return tensor.numpy().astype(np.float32)


def _get_weight_paths(assets: ModelAssets) -> list[Path]:
    assert assets.directory is not None
    return [assets.directory / name for name in list_weight_files(assets)]


def _iter_file_tensors(assets: ModelAssets) -> Iterator[tuple[str, torch.dtype, FileTensor]]:
    """Yield each floating-point tensor of the checkpoint. The safetensors package does not expose their offsets."""
    for path in _get_weight_paths(assets):
        mapped = MappedFile(path)
        file, data_start = WeightsFile(mapped, keep_open=True), 8 + int.from_bytes(mapped.data[:8], "little")
        for name, entry in json.loads(mapped.data[8:data_start]).items():
            if name != "__metadata__" and (dtype := _TORCH_TYPES.get(entry["dtype"])) and math.prod(entry["shape"]):
                yield name, dtype, _make_file_tensor(file, data_start + entry["data_offsets"][0], dtype, entry["shape"])


def _make_file_tensor(file: WeightsFile, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> FileTensor:
    return FileTensor(file, offset, ir.ExternalTensor("", 0, None, _ONNX_TYPES[dtype], shape=ir.Shape(shape), name=""))


def _find_file_tensor(
    name: str, weight: torch.Tensor, candidates: Sequence[tuple[str, FileTensor]], compares_all: bool
) -> FileTensor | None:
    """Return the candidate that `weight` was loaded from, if any. Loading may change the prefix of its `name`."""
    reversed_name = name.replace(".base_layer", "").split(".")[::-1]

    def count_common_suffix(candidate: tuple[str, FileTensor]) -> int:
        part_pairs = zip(reversed_name, candidate[0].split(".")[::-1], strict=False)
        return sum(takewhile(bool, (part == file_part for part, file_part in part_pairs)))

    if not candidates or not weight.is_contiguous():
        return None
    _, tensor = max(candidates, key=count_common_suffix)
    starts = np.linspace(0, max(weight.numel() - _SAMPLE_LENGTH, 0), _SAMPLE_COUNT).astype(int)
    ranges = [slice(None)] if compares_all else [slice(start, start + _SAMPLE_LENGTH) for start in starts]
    loaded_values, file_values = weight.view(-1), tensor.numpy().reshape(-1)
    is_equal = all(
        torch.equal(loaded_values[indices], torch.from_numpy(file_values[indices].astype(np.float32)).to(weight.dtype))
        for indices in ranges
    )
    return tensor if is_equal else None


def _write_temporary_tensor(weight: torch.Tensor) -> ir.TensorProtocol:
    """Write a `weight` that was computed on loading, such as the stacked weights of experts, to a temporary file."""
    directory = tempfile.TemporaryDirectory(prefix="onnxweld-")
    path = Path(directory.name, "weight")
    weight.contiguous().view(-1).view(torch.uint8).numpy().tofile(path)
    tensor = _make_file_tensor(WeightsFile(MappedFile(path), keep_open=False), 0, weight.dtype, weight.shape)
    weakref.finalize(tensor, directory.cleanup)
    return tensor
