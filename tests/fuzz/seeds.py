import pytest


def make_seed_batches(quick_count, total_count, batch_size):
    """Return pytest parameters for ranges of `batch_size` seeds. Seeds from `quick_count` need `pytest -m long`."""
    return [
        pytest.param(range(start, start + batch_size), marks=[pytest.mark.long] if start >= quick_count else [])
        for start in range(0, total_count, batch_size)
    ]
