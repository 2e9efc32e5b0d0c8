from types import SimpleNamespace

import pytest
from stored_models import INPUT, make_linear_model

from onnxweld.io.load import load_model
from onnxweld.runtime import timing
from onnxweld.runtime.session import Session
from onnxweld.runtime.timing import measure_interleaved


@pytest.fixture
def fake_clock(monkeypatch):
    """A simulated clock. A session from `make_session(latency)` takes `latency(now)` seconds, and longer when cold."""
    state = SimpleNamespace(now=0.0, feeds=[])
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: state.now))

    def make_session(latency):
        cold_latencies = [0.5]

        def time(feed, repeats):
            state.feeds.append(feed)
            runs = []
            for _ in range(repeats):
                runs.append(cold_latencies.pop() if cold_latencies else latency(state.now))
                state.now += runs[-1]
            return runs

        return SimpleNamespace(time=time)

    state.make_session = make_session
    return state


def test_speed_drift_preserves_latency_ratio(fake_clock):
    sessions = [fake_clock.make_session(lambda now, latency=latency: latency * (1 + now)) for latency in (0.001, 0.002)]
    fast, slow = measure_interleaved(sessions, {}, seconds=4)
    assert slow.median_ms / fast.median_ms == pytest.approx(2, rel=0.05)
    assert fast.spread_ms > 0
    assert 5 <= fake_clock.now < 6


def test_slow_model_is_measured_three_times_after_warm_up(fake_clock):
    assert measure_interleaved([fake_clock.make_session(lambda _: 2.0)], {}, seconds=0.1) == [
        timing.Timing(2000.0, 0.0, 3)
    ]


def test_sessions_accept_separate_feeds(fake_clock):
    measure_interleaved([fake_clock.make_session(lambda _: 1.0) for _ in range(2)], [{"a": 0}, {"b": 0}], seconds=0)
    assert "".join(name for feed in fake_clock.feeds for name in feed) == "ab" + "ab" + "ba" + "ab"


def test_real_session_has_positive_latency():
    with Session(load_model(make_linear_model())) as session:
        (result,) = measure_interleaved([session], {"x": INPUT}, seconds=0.01)
    assert result.run_count >= 3 and result.median_ms > 0
