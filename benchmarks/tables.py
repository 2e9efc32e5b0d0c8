"""Formats benchmark results as Markdown tables, and writes them between the markers in docs/performance.md."""

import json
import re
from pathlib import Path
from statistics import geometric_mean, median

from candidates import RESULTS_FILE_NAME

PAGE_PATH = Path(__file__).parents[1] / "docs" / "performance.md"
MAX_ROUNDING_ERROR = 1e-6


def load_results(work_directory, names):
    """Return the parsed results of those subdirectories `names` that have been benchmarked."""
    paths = (work_directory / name / RESULTS_FILE_NAME for name in names)
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def format_table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def publish_section(marker, text):
    """Print `text`, and write it between the HTML comments named `marker` in the page."""
    print(text, end="\n\n")
    section = re.compile(f"(?<=<!-- {marker} -->\n).*?(?=<!-- /{marker} -->)", re.DOTALL)
    PAGE_PATH.write_text(section.sub(lambda _: f"{text}\n", PAGE_PATH.read_text()))


def format_milliseconds(milliseconds):
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


def select_lossless_pair(results, workload):
    """Return the records of the fastest lossless peer on `workload` and of onnxweld's headline variant."""
    records = [
        record for record in results["candidates"] if record["error"] <= MAX_ROUNDING_ERROR and not record["is_lossy"]
    ]
    peer_records = [record for record in records if record["origin"] == "peer"]
    headline_records = [record for record in records if record["is_headline"]]
    return [min(group, key=lambda record: record["ms"][workload]) for group in (peer_records, headline_records)]


def format_workload_title(results, workload):
    fraction = results["unpadded_fractions"][workload]
    return f"{results['title']}, {workload}" + (f" ({fraction:.0%} real tokens)" if fraction < 1 else "")


def publish_speed(all_results):
    rows, speedups = [], []
    for results in all_results:
        for workload in results["unpadded_fractions"]:
            peer_record, onnxweld_record = select_lossless_pair(results, workload)
            speedups.append(peer_record["ms"][workload] / onnxweld_record["ms"][workload])
            rows.append([format_workload_title(results, workload), f"**{speedups[-1]:.2f}x**", peer_record["name"]])
    rows.append(["geometric mean", f"**{geometric_mean(speedups):.2f}x**", ""])
    gflops = median(results["matmul_gflops"] for results in all_results)
    summary = format_table(["workload", "exact", "over"], rows)
    publish_section("exact", f"{summary}\n\nOne large fp32 matrix product runs at {gflops:.0f} GFLOP/s here.")
    publish_section("times", "\n\n".join(map(format_details, all_results)))


def format_details(results):
    """Format one row per candidate name. Each cell is the minimum over the variants of that name."""
    workloads, rows = list(results["unpadded_fractions"]), []
    for name in dict.fromkeys(record["name"] for record in results["candidates"]):
        variants = [record for record in results["candidates"] if record["name"] == name]
        error = min(record["error"] for record in variants)
        over_budget = " (over)" if error > variants[0]["budget"] else ""
        error_cell = "exact" if error <= MAX_ROUNDING_ERROR else f"{error:.2g}{over_budget}"
        latencies = [format_milliseconds(min(record["ms"][workload] for record in variants)) for workload in workloads]
        sizes = (f"{min(record[key] for record in variants):,.0f}" for key in ("node_count", "megabytes"))
        name_cell = f"**{name}**" if variants[0]["origin"] == "onnxweld" else name
        rows.append([name_cell, *latencies, error_cell, *sizes, variants[0]["build_seconds"] or ""])
    header = [f"{results['title']}, ms", *workloads, results["candidates"][0]["metric"], "nodes", "MB", "made in, s"]
    return format_table(header, rows)


def publish_tasks(all_results):
    speedup_rows, latency_rows = [], []
    for results in all_results:
        records, title = results["candidates"], f"{results['title']}, {results['workload']}"
        export_record, onnxweld_records = records[0], [record for record in records if record["origin"] == "onnxweld"]
        speedups = [f"{export_record['ms'] / record['ms']:.2f}x" for record in onnxweld_records]
        speedup_rows.append([title, *[*speedups, ""][:3], onnxweld_records[1]["build_seconds"]])
        latency_rows.append({"": results["title"]} | {record["name"]: _format_task_cell(record) for record in records})
    header = ["workload", "fp32", "`--fast`", "with `--samples`", "`--fast` made in, s"]
    publish_section("task-ratios", format_table(header, speedup_rows))
    names = list(dict.fromkeys(name for row in latency_rows for name in row))
    rows = [[row.get(name, "") for name in names] for row in latency_rows]
    publish_section("task-times", format_table(["ms (error)", *names[1:]], rows))


def _format_task_cell(record):
    """Format the latency of `record`, with its error if that exceeds rounding."""
    if not record.get("error", 0) > MAX_ROUNDING_ERROR:
        return format_milliseconds(record["ms"])
    over_budget = ", over" if record["error"] > record["budget"] else ""
    return f"{format_milliseconds(record['ms'])} ({record['error']:.2g}{over_budget})"


def publish_decoders(all_results):
    formatted_tables = []
    for results in all_results:
        records = results["candidates"]
        keys = (key for record in reversed(records.values()) for key in record if key != "prompt editing")
        columns = list(dict.fromkeys(keys))
        rows = [[name, *(_format_decoder_cell(record, key) for key in columns)] for name, record in records.items()]
        formatted_tables.append(format_table([results["title"], *columns], rows))
    publish_section("decoders", "\n\n".join(formatted_tables))


def _format_decoder_cell(record, key):
    if record.get(key) is None:
        return ""
    return f"{record[key]:.2g}" if "KL" in key else format_milliseconds(record[key])
