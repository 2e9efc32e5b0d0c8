"""`--padding right`: sequence lengths from the mask, the shared cache buffer and the guard."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from graphs import VOCABULARY_SIZE, assert_close, assert_idempotent, build_decoder, create_session

import onnxweld

PROMPTS = [[5, 9, 2, 7, 7, 1], [3, 4], [8, 8, 6, 1]]
CACHE = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


@pytest.fixture(scope="module")
def right_padded():
    return onnxweld.optimize(build_decoder(), padding="right")


def make_feed(ids, mask, past):
    positions = np.maximum(np.cumsum(mask, 1) - 1, 0)[:, -len(ids[0]) :]
    pasts = {f"past_key_values.{name}": array for name, array in zip(CACHE, past, strict=True)}
    return {"input_ids": np.array(ids), "attention_mask": np.array(mask), "position_ids": positions, **pasts}


def make_empty_cache(batch, length=0):
    return [np.zeros((batch, 2, length, 16), np.float32) for _ in CACHE]


def compute_unbatched_logits(ids):
    return create_session(build_decoder()).run(None, make_feed([ids], [[1] * len(ids)], make_empty_cache(1)))[0][0, -1]


def pad_rows(rows):
    width = max(map(len, rows))
    return [row + [0] * (width - len(row)) for row in rows], [[int(i < len(row)) for i in range(width)] for row in rows]


def test_sequence_lengths_are_computed_once_from_mask(right_padded):
    nodes = right_padded.model.graph.node
    producers = {output: node for node in nodes for output in node.output}
    [(last_key, max_length)] = {tuple(node.input[5:7]) for node in nodes if node.op_type == "GroupQueryAttention"}
    counts = producers[producers[last_key].input[0]]

    assert (producers[last_key].op_type, producers[max_length].op_type, counts.op_type) == (
        "Sub",
        "ReduceMax",
        "ReduceSum",
    )
    assert producers[max_length].input[0] == counts.output[0]
    assert (producers[counts.input[0]].op_type, producers[counts.input[0]].input) == ("Cast", ["attention_mask"])
    inferred = onnx.shape_inference.infer_shapes(right_padded.model, strict_mode=True).graph.value_info
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in inferred}
    assert (ranks[last_key], ranks[max_length]) == (1, 0)
    assert right_padded.report.narrowing == ("--padding right",)
    assert {entry.key: entry.value for entry in right_padded.model.metadata_props}[
        "onnxweld.narrowing"
    ] == "--padding right"
    assert_idempotent(right_padded.model, padding="right")


def test_ragged_batch_matches_unbatched_decoding(right_padded):
    session, (ids, mask) = create_session(right_padded.model, optimize=True), pad_rows(PROMPTS)
    logits, *past = session.run(None, make_feed(ids, mask, make_empty_cache(3)))
    texts = [list(prompt) for prompt in PROMPTS]
    for row, text in enumerate(texts):
        assert_close(compute_unbatched_logits(text), logits[row, len(text) - 1])
    for step in range(3):
        mask = [[*row, 1] for row in mask]
        logits, *past = session.run(None, make_feed([[step]] * 3, mask, past))
        for row, text in enumerate(texts):
            text.append(step)
            assert_close(compute_unbatched_logits(text), logits[row, 0])


def test_per_row_position_ids_are_preserved(right_padded):
    ids, mask = pad_rows(PROMPTS[::-1])
    feed = make_feed(ids, mask, make_empty_cache(3)) | {
        "position_ids": np.random.default_rng(0).integers(500, size=(3, 6))
    }
    expected, actual = (create_session(model).run(None, feed)[0] for model in (build_decoder(), right_padded.model))
    assert_close(expected, actual, where=np.array(mask) == 1)


def test_past_and_present_share_one_buffer(right_padded):
    session, (ids, mask) = create_session(right_padded.model), pad_rows(PROMPTS)
    buffers = [ort.OrtValue.ortvalue_from_numpy(array) for array in make_empty_cache(3, 16)]

    def run_step(ids, mask):
        binding = session.io_binding()
        for name, array in list(make_feed(ids, mask, buffers).items())[:3]:
            binding.bind_cpu_input(name, np.ascontiguousarray(array))
        binding.bind_output("logits")
        for name, buffer in zip(CACHE, buffers, strict=True):
            binding.bind_ortvalue_input(f"past_key_values.{name}", buffer)
            binding.bind_ortvalue_output(f"present.{name}", buffer)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    run_step(ids, mask)
    logits = run_step([[VOCABULARY_SIZE - 1]] * 3, [[*row, 1] for row in mask])

    for row, prompt in enumerate(PROMPTS):
        assert_close(compute_unbatched_logits([*prompt, VOCABULARY_SIZE - 1]), logits[row, 0])


@pytest.mark.parametrize(
    ("mask", "past"),
    [
        pytest.param([[1, 1, 1], [0, 1, 1]], 0, id="left"),
        pytest.param([[1, 1, 1], [1, 0, 1]], 0, id="hole"),
        pytest.param([[0, 1, 1, 1]], 3, id="left while decoding"),
        pytest.param([[1, 1, 1, 1, 0]], 3, id="a padded chunk"),
        pytest.param([[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]], 3, id="a batch of chunks"),
    ],
)
def test_guard_rejects_mask_that_is_not_right_padded(right_padded, mask, past):
    ids = [[1] * (len(mask[0]) - past)] * len(mask)
    with pytest.raises(Exception, match=r"padded on the right|batch_size must be 1"):
        create_session(right_padded.model, optimize=True).run(
            None, make_feed(ids, mask, make_empty_cache(len(mask), past))
        )


def test_default_options_record_no_narrowing():
    assert onnxweld.optimize(build_decoder(), verify=False).report.narrowing == ()
