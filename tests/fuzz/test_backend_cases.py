"""Checks that each ONNX backend node test that passes on the runtime also passes after optimization."""

import warnings

import numpy as np
import onnx
import pytest
from graphs import run_model
from onnx import numpy_helper

import onnxweld

pytestmark = pytest.mark.real


def is_close(expected_output, actual_output, case):
    if isinstance(expected_output, list):
        return (
            isinstance(actual_output, list)
            and len(expected_output) == len(actual_output)
            and all(map(is_close, expected_output, actual_output, [case] * len(actual_output), strict=True))
        )
    if expected_output is None or actual_output is None:
        return expected_output is actual_output
    expected_output = (
        numpy_helper.to_array(expected_output)
        if isinstance(expected_output, onnx.TensorProto)
        else np.asarray(expected_output)
    )
    if expected_output.shape != actual_output.shape:
        return False
    if expected_output.dtype.kind != "f":
        return np.array_equal(expected_output, actual_output)
    return np.allclose(
        actual_output,
        expected_output,
        case.rtol,
        max(case.atol, 4 * np.finfo(expected_output.dtype).eps),
        equal_nan=True,
    )


def is_passing(model, feed, expected, case):
    try:
        return is_close(list(expected), run_model(model, feed), case)
    except Exception:  # the runtime's errors share no narrower base class
        return False


def iter_constant_variants(case, inputs):
    """Yield (model, feed) for `case` with no, all but the first, and all inputs as constants."""
    names = [value.name for value in case.model.graph.input]
    can_be_constant = all(isinstance(array, np.ndarray | np.generic) for array in inputs)
    for input_count in dict.fromkeys([len(names), *([min(1, len(names)), 0] if can_be_constant else [])]):
        model = onnx.load_from_string(case.model.SerializeToString())
        del model.graph.input[input_count:]
        arrays = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
        model.graph.initializer.extend(
            map(numpy_helper.from_array, arrays[input_count:], names[input_count:], strict=True)
        )
        model.ir_version = max(model.ir_version, 4)
        yield model, dict(zip(names[:input_count], arrays, strict=False))


def test_backend_node_cases_pass_after_optimization():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases(None)
    checked_count, failures = 0, []
    for case in cases:
        inputs, expected = case.data_sets[0]
        for model, feed in iter_constant_variants(case, inputs):
            if is_passing(model, feed, expected, case):
                checked_count += 1
                try:
                    result = onnxweld.optimize(model, verify=False)
                except Exception as error:
                    failures.append(f"{case.name} with {len(feed)} inputs: {error!r}")
                    continue
                if result.report.rejections or not is_passing(result.model, feed, expected, case):
                    failures.append(f"{case.name} with {len(feed)} inputs: {result.report.rejections}")
    print(f"{checked_count} graphs from {len(cases)} cases")
    assert checked_count > 2000
    assert not failures, "\n".join(failures)
