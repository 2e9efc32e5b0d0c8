"""The headline table and chart: the speedup of `--fast` over the fastest ONNX Runtime peer within the same budget."""

from dataclasses import dataclass
from statistics import geometric_mean

import tables
from candidates import FAST_NAME
from models import KL_BUDGET, MODELS
from task_models import TASK_MODELS


@dataclass(frozen=True)
class Comparison:
    """The result of `--fast` against the best peer on one workload."""

    workload: str
    speedup: float
    peer_name: str
    budget_used: float
    unconstrained_speedup: float  # of the fastest ONNX Runtime model, regardless of its error
    is_favorable: bool = False  # a padded batch, or a mixture of experts


def compare_with_best_peer(workload, records, get_latency, *, is_favorable=False):
    fast_record = next(record for record in records if record["name"] == FAST_NAME)
    eligible_peers = (
        record
        for record in records
        if record["origin"] == "peer" and (not record["is_lossy"] or record["error"] <= record["budget"])
    )
    best_peer = min(eligible_peers, key=get_latency)
    min_latency = min(get_latency(record) for record in records if record["origin"] in ("peer", "onnxweld"))
    return Comparison(
        workload,
        speedup=get_latency(best_peer) / get_latency(fast_record),
        peer_name=best_peer["name"],
        budget_used=fast_record["error"] / fast_record["budget"],
        unconstrained_speedup=get_latency(best_peer) / min_latency,
        is_favorable=is_favorable,
    )


def compare_text_workloads(results):
    for workload, unpadded_fraction in results["unpadded_fractions"].items():
        yield compare_with_best_peer(
            tables.format_workload_title(results, workload),
            results["candidates"],
            lambda record, key=workload: record["ms"][key],
            is_favorable=unpadded_fraction < 1,
        )


def compare_task_workloads(results):
    title = f"{results['title']}, {results['workload']}"
    yield compare_with_best_peer(title, results["candidates"], lambda record: record["ms"])


def compare_decoder_workloads(results):
    """Compare with the GenAI builder. It rejects a mixture of experts, whose fastest baseline is PyTorch."""
    records = results["candidates"]
    fast_record = records[FAST_NAME]
    peer_name = next(name for name in ("GenAI builder, int8", "PyTorch, fp32") if name in records)
    for length in (key.removeprefix("KL ") for key in fast_record if key.startswith("KL")):
        for phase, title in (("prompt", f"prompt of {length}"), ("token", f"next token at {length}")):
            speedup = records[peer_name][f"{phase} {length}"] / fast_record[f"{phase} {length}"]
            budget_used = fast_record[f"KL {length}"] / KL_BUDGET
            workload = f"{results['title']} in GenAI, {title}"
            yield Comparison(workload, speedup, peer_name, budget_used, max(speedup, 1), "PyTorch" in peer_name)


def publish_headline(work_directory):
    decoder_names = [path.name for path in sorted(work_directory.glob("decoder-*"))]
    comparisons = [
        comparison
        for names, compare_workloads in (
            (MODELS, compare_text_workloads),
            (TASK_MODELS, compare_task_workloads),
            (decoder_names, compare_decoder_workloads),
        )
        for results in tables.load_results(work_directory, names)
        for comparison in compare_workloads(results)
    ]
    rows = [
        [
            row.workload,
            f"**{row.speedup:.2f}x**",
            row.peer_name,
            f"{row.budget_used:.0%}",
            f"{row.unconstrained_speedup:.2f}x",
        ]
        for row in comparisons
    ]
    subsets = {
        "geometric mean": comparisons,
        "without padded batches and experts": [comparison for comparison in comparisons if not comparison.is_favorable],
    }
    for name, subset in subsets.items():
        if subset:
            mean_speedup = geometric_mean(comparison.speedup for comparison in subset)
            mean_unconstrained_speedup = geometric_mean(comparison.unconstrained_speedup for comparison in subset)
            rows.append([name, f"**{mean_speedup:.2f}x**", "", "", f"{mean_unconstrained_speedup:.2f}x"])
    header = ["workload", "`--fast`", "over", "share of the budget", "best at any error"]
    tables.publish_section("fast", tables.format_table(header, rows))
    save_chart(comparisons)


def save_chart(comparisons):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "onnxweld"})
    figure = Figure(figsize=(9, 0.25 * len(comparisons) + 1), layout="constrained")
    axes = figure.subplots()
    workloads = [comparison.workload for comparison in comparisons]
    bars = axes.barh(workloads, [comparison.speedup for comparison in comparisons], color="#3b6ea5")
    axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("speed over the fastest peer")
    axes.set_ylim(len(comparisons), -1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(tables.PAGE_PATH.with_suffix(".svg"), metadata={"Date": None})
