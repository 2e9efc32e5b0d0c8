import numpy as np
import pytest
from attention_graphs import Layer, optimize_and_compare_layer
from graphs import LOWEST, SLICE_END, Graph, add_attention, make_padding_mask, make_random_feed, optimize_and_compare

BANDS = {
    "causal": "causal",
    "window": "causal + window 3",
    "two-sided": "band of 2 before and 1 after",
    "lookahead": "band of all before and 1 after",
    "chunks": "bias",
}


@pytest.mark.parametrize("source", ["ranges", "table"])
@pytest.mark.parametrize("band", BANDS)
def test_bands_are_recognized(band, source):
    assert (
        optimize_and_compare_layer(Layer(band=band, band_source=source, masking="fill")).report.attention[0].mask
        == BANDS[band]
    )


@pytest.mark.parametrize(
    ("layer", "mask"),
    [
        (Layer(band="top left", key_source="cache"), "bias"),
        (Layer(band="causal", fill=-1e4), "bias"),
        (Layer(band="causal", fill=-np.inf, masking="subtract"), "causal"),
        (Layer(padding="equal", fill=-3.0), "key padding"),
        (Layer(padding="where", band="causal", masking="merged"), "causal + key padding"),
        (Layer(padding="float"), "bias"),
        (Layer(padding="full"), "bias"),
    ],
    ids=repr,
)
def test_masks_reduce_to_band_padding_or_bias(layer, mask):
    assert optimize_and_compare_layer(layer).report.attention[0].mask == mask


@pytest.mark.parametrize(
    ("pixels", "mask"), [("ones", "none"), ("cropped ones", "key padding"), ("input", "key padding")]
)
def test_all_ones_mask_is_recognized_through_resize(pixels, mask):
    graph = Graph()
    image, grid = (
        graph.input("image", ["batch", 1, "height", "width"]),
        graph.input("grid", ["batch", 1, "rows", "columns"]),
    )
    padding_values = image if pixels == "input" else graph.Expand(np.float32(1), graph.Shape(image))
    region = np.float32([0, 0, 0, 0, 1, 1, 1, 2])  # half of it lies outside
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize"} if pixels == "cropped ones" else {}
    is_visible = graph.Resize(padding_values, region, None, graph.Shape(grid), **crop).cast(bool).reshape(0, 1, 1, -1)
    heads = grid.reshape(0, 1, -1, 1) * graph.weight(2, 1, 8)
    model = graph.model(
        add_attention(graph, heads, heads, heads, 0.3, graph.Where(is_visible, np.float32(0), np.float32(LOWEST)))
    )
    feed = make_random_feed(model, batch=1, rows=2, columns=4, image=np.tri(4, 8, dtype="f")[None, None])
    assert optimize_and_compare(model, [feed]).report.attention[0].mask == mask


def recognize_mask(build_bias, padding_values=None, cached=False):
    """Optimize attention with the bias from `build_bias`, and return the report's description of its mask."""
    graph = Graph()
    query, key, value = (graph.input(name, ["batch", 2, "tokens", 8]) for name in "qkv")
    mask = graph.input("mask", ["batch", "past + 1" if cached else "tokens"], np.int64)
    pasts = [graph.input(f"past_{name}", ["batch", 2, "past", 8]) for name in ("kv" if cached else "")]
    key, value = (
        (graph.Concat(past, new, axis=2) for past, new in zip(pasts, (key, value), strict=True))
        if cached
        else (key, value)
    )
    bias = build_bias(graph, mask, query.size(2), pasts[0].size(2) if cached else graph.constant(0))
    model, rng = (
        graph.model(add_attention(graph, query, key, value, 0.3, bias), *([key, value] if cached else [])),
        np.random.default_rng(0),
    )
    feeds = []
    for tokens, past in [(6, 0), *([(1, 5), (4, 2)] if cached else [])]:
        mask_values = make_padding_mask(3, 6, "right", rng) if padding_values is None else [padding_values] * 3
        feeds.append(make_random_feed(model, tokens=tokens, past=past, mask=mask_values))
    return optimize_and_compare(model, feeds).report.attention[0].mask


def emit_key_bias(graph, condition):
    return graph.Where(condition, LOWEST, 0.0).unsqueeze(1, 2)


@pytest.mark.parametrize(
    ("build_condition", "expected"),
    [
        (lambda graph, ids: graph.Equal(ids, 1), "key padding"),
        (lambda graph, ids: graph.Not(graph.Equal(ids, 7)), "key padding"),
        (lambda graph, ids: graph.Equal(ids, -100), "key padding"),
        (lambda graph, ids: graph.Or(graph.Equal(ids, 0), graph.Equal(ids, -100)), "bias"),
        (lambda graph, ids: graph.Or(graph.Equal(ids, 0), graph.Equal(ids, 3)), "bias"),
        (lambda graph, ids: graph.Less(ids, 3), "bias"),
        (lambda graph, ids: graph.Less(graph.CumSum(ids, 1), 1), "bias"),
    ],
)
def test_padding_is_recognized_from_token_comparison(build_condition, expected):
    assert (
        recognize_mask(
            lambda graph, ids, *_: emit_key_bias(graph, build_condition(graph, ids)),
            padding_values=[0, 7, 1, -100, 3, 200],
        )
        == expected
    )


def emit_legacy_causal_bias(graph, mask, tokens, past, cache_bias=0.0):
    """Emit the causal mask of transformers up to 4.37, with `cache_bias` in the columns of the cache."""
    positions = graph.Range(0, tokens, 1)
    square = graph.Where(
        graph.Less(positions, (positions + 1).reshape(tokens, 1)), 0.0, graph.constant(LOWEST).expand(tokens, tokens)
    )
    causal = graph.Concat(graph.constant(cache_bias).expand(tokens, past), square, axis=-1).expand(
        mask.size(0), 1, tokens, past + tokens
    )
    inverted = 1.0 - mask.unsqueeze(1, 2).expand(mask.size(0), 1, tokens, mask.size(1)).cast(np.float32)
    return graph.Where(inverted.cast(bool), LOWEST, inverted) + causal


def test_triangle_with_zero_prefix_is_causal():
    assert recognize_mask(emit_legacy_causal_bias, cached=True) == "causal + key padding"


def test_triangle_with_nonzero_prefix_is_not_causal():
    assert "causal" not in recognize_mask(
        lambda *mask_values: emit_legacy_causal_bias(*mask_values, cache_bias=-1.0), cached=True
    )


def test_table_with_one_extra_masked_entry_is_bias():
    table = np.triu(np.full((8, 8), LOWEST, np.float32), 1)
    assert (
        recognize_mask(lambda graph, _, tokens, past: graph.constant(table).slice(0, 0, tokens).slice(1, 0, tokens))
        == "causal"
    )
    table[4, 1] = LOWEST
    assert (
        recognize_mask(lambda graph, _, tokens, past: graph.constant(table).slice(0, 0, tokens).slice(1, 0, tokens))
        == "bias"
    )


def test_window_longer_than_test_inputs_is_recognized():
    def emit_window_bias(graph, mask, tokens, past):
        distance = graph.Range(0, tokens, 1).unsqueeze(1) - graph.Range(0, tokens, 1)
        return graph.Where(graph.Or(graph.Less(distance, 0), graph.GreaterOrEqual(distance, 4096)), LOWEST, 0.0)

    assert recognize_mask(emit_window_bias) == "causal + window 4096"


def test_query_padding_is_not_key_padding():
    assert recognize_mask(lambda graph, mask, *_: (1.0 - mask.cast(np.float32)).unsqueeze(1, 3) * -5.0) == "bias"


def test_additive_fill_preserves_huge_masked_score():
    graph = Graph()
    query, key, value = (graph.input(name, [1, 1, 4, 8]) for name in "qkv")
    bias = (1.0 - graph.input("mask", [1, 4], np.int64).cast(np.float32)) * -1e4
    keys = np.ones((1, 1, 4, 8)) * [[1], [1], [1], [1e5]]
    result = optimize_and_compare(
        graph.model(add_attention(graph, query, key, value, 1.0, bias)),
        query=np.ones((1, 1, 4, 8)),
        key=keys,
        mask=[[1, 1, 1, 0]],
    )
    assert result.report.attention[0].mask == "key padding"


@pytest.mark.parametrize("reverse", [False, True])
def test_scattered_mask_is_recognized_only_with_identity_indices(reverse):
    def emit_scattered_bias(graph, mask, tokens, past):
        rows = graph.Range(0, mask.size(0), 1)
        rows = mask.size(0) - 1 - rows if reverse else rows
        padding = graph.Where(mask.cast(bool), 0.0, LOWEST)
        return graph.ScatterND(graph.ConstantOfShape(graph.Shape(mask)), rows.unsqueeze(1), padding).unsqueeze(1, 2)

    assert recognize_mask(emit_scattered_bias) == ("bias" if reverse else "key padding")


def test_nested_gather_implies_no_size_bound():
    graph = Graph()
    query, key, value = (graph.input(name, [1, 2, "tokens", 8]) for name in "qkv")
    classes = graph.Gather(graph.Range(0, 1000, 1), graph.input("ids", ["tokens"], np.int64))
    table = graph.input("table", ["rows"])
    optimize_and_compare(
        graph.model(
            add_attention(graph, query, key, value, 0.3, graph.Gather(table, classes)),
            graph.Shape(table.slice(0, 0, 500)),
        )
    )


def test_attention_fuses_behind_a_mask_computed_with_flips():
    """Compute the frame mask as Wav2Vec2 does: `flip(cumsum(flip(last_frame)))`."""
    graph = Graph()
    frames = graph.input("frames", ["batch", "tokens", 16])
    is_last = graph.Equal(graph.Range(1, frames.size(1) + 1, 1), graph.input("lengths", ["batch", 1], np.int64))
    counts = graph.CumSum(is_last.cast(np.int64).slice(1, -1, -SLICE_END, step=-1), 1)
    is_real = counts.slice(1, -1, -SLICE_END, step=-1).cast(bool)
    states = graph.Where(is_real.unsqueeze(2), frames, 0.0)
    query, key = (
        (states @ graph.weight(16, 16)).reshape(states.size(0), states.size(1), -1, 8).transpose(0, 2, 1, 3)
        for _ in range(2)
    )
    bias = graph.Where(is_real.unsqueeze(1, 2), 0.0, LOWEST)
    model = graph.model(add_attention(graph, query + graph.weight(2, 1, 8), key, key, 0.3, bias))
    assert not optimize_and_compare(model, batch=2, tokens=5, lengths=[[5], [2]]).ops["Softmax"]
