"""The commands and their options. Slow imports are inside the functions, so that `--help` starts quickly."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from onnxweld.config.specs import Activations, CacheType, Padding, Pool, Precision, Provider, TargetName
from onnxweld.errors import OnnxweldError

EXIT_DIFFERENT, EXIT_FAILED, EXIT_REPORT_FAILED = 1, 2, 3

app = typer.Typer(
    help="Makes ONNX transformers faster on stock ONNX Runtime, and checks the result by running it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode="rich",
    pretty_exceptions_enable=False,
)

Model = Annotated[str, Argument(metavar="MODEL", help="An .onnx file, a directory or a Hugging Face Hub id.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
# The panels of `optimize --help`.
AUTO_PANEL, LOSSY_PANEL, INTERFACE_PANEL = (
    "Automatic selection",
    "Faster, and slightly less exact",
    "Faster, with a narrower interface",
)
DATA_PANEL, TARGET_PANEL, SOURCE_PANEL, CHECKS_PANEL = (
    "Your data",
    "Where it will run",
    "From the Hub or a checkpoint",
    "Checks and reports",
)

_SAMPLES_HELP = "Real inputs: a .txt, .csv, .tsv, .json, .jsonl or .npz file, or a directory of images, audio or .npz."
Samples = Annotated[Path | None, Option(metavar="PATH", help=_SAMPLES_HELP, rich_help_panel=DATA_PANEL)]
TextColumns = Annotated[
    list[str] | None,
    Option(
        "--text-column",
        metavar="NAME",
        help="The column that holds the text. Repeat it for text pairs.",
        rich_help_panel=DATA_PANEL,
    ),
]
Tokenizer = Annotated[
    str | None,
    Option(
        metavar="ID_OR_PATH",
        help="For text samples. Default: the one in the model's directory.",
        rich_help_panel=DATA_PANEL,
    ),
]
_SHAPES_HELP = "Batch and tokens to time at, such as 8x128, or 1x1+512 for one token after 512. Repeatable."
Shapes = Annotated[list[str] | None, Option("--shape", metavar="BxT", help=_SHAPES_HELP, rich_help_panel=DATA_PANEL)]
RuntimeVersion = Annotated[
    str | None,
    Option(
        metavar="X.Y",
        help="The oldest ONNX Runtime that must run it. Default: the installed one.",
        rich_help_panel=TARGET_PANEL,
    ),
]
Python = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="Run models with this interpreter's ONNX Runtime. Default: the current one.",
        rich_help_panel=TARGET_PANEL,
    ),
]
Target = Annotated[
    TargetName, Option(help="The kind of device. onnx: standard operators only.", rich_help_panel=TARGET_PANEL)
]
MaxError = Annotated[
    float | None,
    Option(
        metavar="E", help="The error budget: 1 - cosine for embeddings, KL for logits.", rich_help_panel=LOSSY_PANEL
    ),
]
MaxChanged = Annotated[
    float | None,
    Option(
        metavar="FRACTION",
        help="The fraction of labels, spans or tokens that may change, such as 0.01.",
        rich_help_panel=LOSSY_PANEL,
    ),
]


def _make_option(panel: str, help_text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help_text, metavar=metavar, rich_help_panel=panel)


def _format_examples(*commands: str) -> str:
    return "\n\n".join(["Examples:", *(f"onnxweld {command}" for command in commands)])


def main() -> None:
    gc.set_threshold(50_000)  # graphs are many small long-lived objects, and collection took 5% of the run time
    atexit.register(gc.freeze)  # skip the final collection at exit
    try:
        with _handle_output_errors(EXIT_FAILED):
            app()
    except OnnxweldError as error:
        _exit_with_error(str(error), EXIT_FAILED)


@contextmanager
def _handle_output_errors(exit_code: int) -> Iterator[None]:
    """Exit with `exit_code` and a one-line message if standard output cannot be written."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.filename is not None:
            _exit_with_error(f"{error.filename}: {error.strerror}", exit_code)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise Python flushes again at exit
        _exit_with_error(f"cannot write to standard output: {error.strerror}", exit_code)


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    from onnxweld.cli.terminal import escape_control_characters

    with suppress(OSError):
        print(f"error: {escape_control_characters(message)}", file=sys.stderr)
    sys.exit(exit_code)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"onnxweld {version('onnxweld')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


@app.command(
    epilog=_format_examples(
        "optimize sentence-transformers/all-MiniLM-L6-v2 -o minilm/ --fast",
        "optimize model.onnx -o faster.onnx",
        "optimize model/ -o fast/ --fast --samples reviews.csv --max-changed 0.005",
        "optimize HuggingFaceTB/SmolLM2-135M-Instruct -o smollm/ --fast --genai",
    )
)
def optimize(
    context: typer.Context,
    model: Model,
    output: Annotated[
        Path,
        Option(
            "--output", "-o", metavar="OUT", help="An .onnx file, or a directory to which the tokenizer is copied too."
        ),
    ],
    fast: Annotated[
        bool,
        _make_option(
            AUTO_PANEL, "The fastest model within the error budget. Explicit options take precedence.", "--fast"
        ),
    ] = False,
    precision: Annotated[
        Precision, _make_option(LOSSY_PANEL, "The number format of the weights. auto: the fastest within the budget.")
    ] = "fp32",
    max_error: MaxError = None,
    max_changed: MaxChanged = None,
    cache: Annotated[
        CacheType, _make_option(LOSSY_PANEL, "int8: a language model's cache in a quarter of the memory.")
    ] = "float",
    activations: Annotated[
        Activations, _make_option(LOSSY_PANEL, "How int8 scales its inputs. norm: one fixed range, which may clip.")
    ] = "token",
    fp16_io: Annotated[
        bool, _make_option(LOSSY_PANEL, "With --precision fp16: inputs and outputs too.", "--fp16-io")
    ] = False,
    skip_padding: Annotated[
        bool, _make_option(INTERFACE_PANEL, "Compute real tokens only. Outputs at padding are 0.")
    ] = False,
    pool: Annotated[
        Pool | None, _make_option(INTERFACE_PANEL, "Output one embedding per text. auto: as its configuration says.")
    ] = None,
    normalize: Annotated[
        bool, _make_option(INTERFACE_PANEL, "Scale the embeddings to length 1.", "--normalize")
    ] = False,
    last_logits: Annotated[
        bool, _make_option(INTERFACE_PANEL, "Predict only the token after each row's last one.")
    ] = False,
    padding: Annotated[
        Padding, _make_option(INTERFACE_PANEL, "right: promise that prompts are padded on the right.")
    ] = "any",
    outputs: Annotated[
        str | None, _make_option(INTERFACE_PANEL, "Keep only these outputs.", metavar="NAME,...")
    ] = None,
    dims: Annotated[
        list[str] | None,
        _make_option(INTERFACE_PANEL, "Fix the size of an input's axis. Repeatable.", "--dim", metavar="NAME=N"),
    ] = None,
    samples: Samples = None,
    text_columns: TextColumns = None,
    tokenizer: Tokenizer = None,
    shapes: Shapes = None,
    target: Target = "cpu",
    genai: Annotated[bool, _make_option(TARGET_PANEL, "Write a directory for onnxruntime-genai.", "--genai")] = False,
    speculate: Annotated[
        bool,
        _make_option(
            TARGET_PANEL, "As --genai, and faster where the generated text repeats the prompt.", "--speculate"
        ),
    ] = False,
    runtime_version: RuntimeVersion = None,
    python: Python = None,
    opset: Annotated[
        int | None, _make_option(TARGET_PANEL, "The version of ONNX's operators to write.", metavar="N")
    ] = None,
    graph_capture: Annotated[
        bool, _make_option(TARGET_PANEL, "With --target webgpu: a decoder with no node on the CPU.", "--graph-capture")
    ] = False,
    revision: Annotated[
        str | None, _make_option(SOURCE_PANEL, "A branch, tag or commit. MODEL@REVISION is equivalent.", metavar="NAME")
    ] = None,
    task: Annotated[
        str | None, _make_option(SOURCE_PANEL, "What the model is for, if its config does not say.")
    ] = None,
    trust_remote_code: Annotated[
        bool, _make_option(SOURCE_PANEL, "Let a local checkpoint run its own Python code.", "--trust-remote-code")
    ] = False,
    report: Annotated[
        Path | None, _make_option(CHECKS_PANEL, "Also write an HTML report.", metavar="FILE.html")
    ] = None,
    verify: Annotated[
        bool, _make_option(CHECKS_PANEL, "Check the result by running it. --no-verify runs nothing.")
    ] = True,
    strict: Annotated[
        bool,
        _make_option(CHECKS_PANEL, "Fail, and write nothing, unless the full model passed verification.", "--strict"),
    ] = False,
    tune: Annotated[
        bool, _make_option(CHECKS_PANEL, "Time the alternative forms here, and keep the fastest.", "--tune")
    ] = False,
    disable: Annotated[
        list[str] | None, _make_option(CHECKS_PANEL, "Turn a rewrite off. Repeatable.", metavar="RULE")
    ] = None,
    json: Json = False,
) -> None:
    """Write a faster model. With no option, its outputs equal the original's."""
    from onnxweld.runtime import workers

    with workers.use_interpreter(python):
        workers.release_worker(workers.acquire_worker())  # start it during the imports below

    from onnxweld.api import optimize_files
    from onnxweld.cli import results, terminal

    explicit_names = (
        name
        for name in context.params
        if (origin := context.get_parameter_source(name)) and origin.name == "COMMANDLINE"
    )
    options = {name: context.params[name] for name in explicit_names if name != "json"}
    options |= {} if outputs is None else {"outputs": [name.strip() for name in outputs.split(",")]}
    options |= {"dims": dict(map(_parse_dim, dims))} if dims else {}
    with terminal.show_progress() as progress:
        reports = optimize_files(progress=progress, **options)
    with _handle_output_errors(EXIT_REPORT_FAILED):
        if json:
            results.print_parts("output", reports)
        else:
            for path, part_report in reports.items():
                results.print_report(path, part_report)


def _parse_dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise OnnxweldError(f"--dim takes NAME=N, such as height=224, not {text!r}")
    return name, int(size)


@app.command()
def inspect(
    model: Model,
    target: Target = "cpu",
    runtime_version: RuntimeVersion = None,
    python: Python = None,
    json: Json = False,
) -> None:
    """Show the attention that is recognized, and why any other Softmax is not."""
    from onnxweld import api
    from onnxweld.cli import results
    from onnxweld.sources.locate import locate_source

    parts = locate_source(model).models
    names = [str(part) for part in parts] if len(parts) > 1 else [model]
    findings_by_name = {
        name: api.inspect(name, target=target, runtime_version=runtime_version, python=python) for name in names
    }
    if json:
        results.print_parts("model", findings_by_name)
    else:
        for name, findings in findings_by_name.items():
            results.print_findings(name, findings)


@app.command(epilog=_format_examples("compare model/ fast/ --samples reviews.csv --max-changed 0.01"))
def compare(
    a: Annotated[str, Argument(help="The reference model.")],
    b: Annotated[str, Argument(help="The model to check against it.")],
    samples: Samples = None,
    text_columns: TextColumns = None,
    tokenizer: Tokenizer = None,
    tolerance: Annotated[
        float | None, Option(help="Relative to an output's magnitude. Default: 1e-4 for fp32, more for coarser types.")
    ] = None,
    max_error: MaxError = None,
    max_changed: MaxChanged = None,
    python: Python = None,
    json: Json = False,
) -> None:
    """Run two models on the same inputs. Exit with 1 if they differ beyond the tolerance or budget."""
    from onnxweld import api
    from onnxweld.cli import results, terminal

    comparison = api.compare(
        a,
        b,
        samples=samples,
        text_columns=text_columns or (),
        tokenizer=tokenizer,
        tolerance=tolerance,
        max_error=max_error,
        max_changed=max_changed,
        python=python,
    )
    (terminal.print_json if json else results.print_comparison)(comparison)
    raise typer.Exit(0 if comparison.passed else EXIT_DIFFERENT)


@app.command(epilog=_format_examples("bench model/ fast/ --shape 1x16 --shape 8x128"))
def bench(
    models: Annotated[list[str], Argument(metavar="A [B ...]", help="The models. Speedups are relative to the first.")],
    shapes: Shapes = None,
    samples: Samples = None,
    text_columns: TextColumns = None,
    tokenizer: Tokenizer = None,
    seconds: Annotated[float, Option(help="How long to time each workload.")] = 3.0,
    threads: Annotated[int | None, Option(help="The intra-op thread count. Default: chosen by ONNX Runtime.")] = None,
    profile: Annotated[bool, Option("--profile", help="Also show the time by operator.")] = False,
    target: Annotated[Provider, Option(help="The provider to time on.")] = "cpu",
    python: Python = None,
    json: Json = False,
) -> None:
    """Time models side by side, in interleaved rounds."""
    from onnxweld import api
    from onnxweld.cli import results, terminal

    measurements = api.benchmark(
        *models,
        shapes=shapes or (),
        samples=samples,
        text_columns=text_columns or (),
        tokenizer=tokenizer,
        seconds=seconds,
        threads=threads,
        profile=profile,
        target=target,
        python=python,
    )
    (terminal.print_json if json else results.print_measurements)(measurements)
