"""Finds the rewrites that make a model fail its check, so that only those are excluded."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping

from onnxweld.errors import OnnxweldError
from onnxweld.rewrite.driver import Driver
from onnxweld.rewrite.events import RewriteSite

FAILED_ELSEWHERE = "the rule failed its check elsewhere in this model"
_MAX_FAILURES_PER_RULE = 2  # the rule is then disabled
_MAX_EXCLUSIONS = 12

type Attempt[D: Driver] = Callable[
    [Mapping[RewriteSite, str], int | None], D
]  # rewrites again, with exclusions and a limit


def exclude_failing_rewrites[D: Driver](attempt: Attempt[D], find_mismatch: Callable[[Driver], str | None]) -> D:
    """Return the driver of an `attempt` for which `find_mismatch` is None.

    Every prefix of the applied rewrites gives a complete model, so bisection finds the first one that breaks it.
    """
    excluded = dict[RewriteSite, str]()
    for _ in range(_MAX_EXCLUSIONS):
        driver = attempt(excluded, None)
        mismatch = find_mismatch(driver)
        if mismatch is None:
            return driver
        mismatches = {len(driver.applied_sites): mismatch}

        def has_mismatch(limit: int, mismatches: dict[int, str] = mismatches) -> bool:
            mismatches[limit] = find_mismatch(attempt(excluded, limit)) or ""
            return bool(mismatches[limit])

        count = bisect_left(range(len(driver.applied_sites)), True, key=has_mismatch)
        if not count:
            break
        failing_site = driver.applied_sites[count - 1]
        excluded[failing_site] = mismatches[count]
        if Counter(site.rule for site in excluded)[failing_site.rule] >= _MAX_FAILURES_PER_RULE:
            excluded[RewriteSite(failing_site.rule, "")] = FAILED_ELSEWHERE
    raise OnnxweldError(f"the optimized model fails its check, so it was not written: {mismatch}")
