"""Processes layers concurrently, since one layer's matrices are too small for BLAS to parallelize efficiently."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_limits

_MAX_THREADS = 4  # each thread allocates several copies of a layer's weights


def map_in_parallel[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, from a thread pool.

    BLAS is limited to one thread, since its idle threads spin on the cores that ONNX Runtime needs.
    """
    importlib.import_module("scipy.linalg")  # SciPy bundles its own BLAS, and the limit applies only to loaded ones
    with threadpool_limits(1, user_api="blas"), ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        yield from pool.map(function, items)
