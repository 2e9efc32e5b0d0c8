"""Resolves an .onnx file, a directory or a Hugging Face Hub id to local files."""

import glob
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.assets.weight_files import WEIGHTS_INDEX, list_weight_files
from onnxweld.errors import OnnxweldError, format_error
from onnxweld.io.load import list_weights_locations
from onnxweld.io.weights import describe_os_error
from onnxweld.sources.selection import ADAPTER_WEIGHTS, ONNX_DIRECTORY, Selection, select_files

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(?P<inside>\w[^\\]*?))?/?(?:@(?P<revision>\w[\w./-]*))?", re.ASCII
)


@dataclass(frozen=True)
class Source:
    """The models to optimize and their companion files, all under `root`.

    `models` is empty for a safetensors checkpoint that has not been exported.
    """

    root: Path
    models: tuple[Path, ...]
    companions: tuple[Path, ...]
    is_adapter: bool = False  # the checkpoint holds only a PEFT adapter
    name: str = ""  # a Hub id, or the name of the file or directory
    commit: str | None = None  # set for a Hub model


def locate_source(model: str | Path, *, revision: str | None = None, skips_onnx: bool = False) -> Source:
    """Resolve `model`, preferring a local path to a Hub id. Download only the files that are needed."""
    try:
        path = Path(model).expanduser()
        if str(model) and path.exists():
            if revision:
                raise OnnxweldError(f"--revision is for a model on the Hugging Face Hub, and {model} is a local path")
            return replace(
                _locate_local(path.absolute(), skips_onnx), name=path.resolve().name if path.is_dir() else path.name
            )
    except (OSError, RuntimeError) as error:
        raise OnnxweldError(f"cannot read {model}: {describe_os_error(error)}") from error
    hub_id = _HUB_ID.fullmatch(path.as_posix())
    if hub_id is None or str(model).startswith(".") or hub_id["repo"].endswith(".onnx"):
        raise OnnxweldError(f"no such file or directory: {str(model)!r}")
    if revision and hub_id["revision"] not in (None, revision):
        raise OnnxweldError(f"{model} and --revision {revision} name different revisions")
    return _download_from_hub(
        hub_id["repo"], PurePosixPath(hub_id["inside"] or ""), revision or hub_id["revision"], skips_onnx
    )


def _locate_local(path: Path, skips_onnx: bool) -> Source:
    directory = path if path.is_dir() else path.parent
    # Repositories store their models in onnx/, and the tokenizer and configuration one level up.
    root = (
        directory.parent
        if directory.name == ONNX_DIRECTORY and (directory.parent / "config.json").is_file()
        else directory
    )
    requested_path = PurePosixPath(path.relative_to(root).as_posix())
    selection = select_files(
        _list_files(root), requested_path, is_file=not path.is_dir(), origin=str(path), skips_onnx=skips_onnx
    )
    return _build_source(root, selection)


def _list_files(root: Path) -> list[PurePosixPath]:
    """List the entries of `root` and of its immediate subdirectories."""
    names = [name for pattern in ("*", "*/*") for name in glob.glob(pattern, root_dir=root)]  # noqa: PTH207
    return [PurePosixPath(Path(name).as_posix()) for name in names]


def _build_source(root: Path, selection: Selection) -> Source:
    companions = tuple(filter(Path.is_file, (root / name for name in selection.companions)))
    is_adapter = str(selection.checkpoint) == ADAPTER_WEIGHTS
    for name in _list_shards(root, selection):
        if not (root / name).is_file():
            raise OnnxweldError(f"{WEIGHTS_INDEX} names the shard {str(name)!r}, which is missing from {root}")
    return Source(root, tuple(root / name for name in selection.models), companions, is_adapter)


def _list_shards(root: Path, selection: Selection) -> list[PurePosixPath]:
    """Return the paths, relative to `root`, that the selected shard index names."""
    if selection.checkpoint is None or selection.checkpoint.name != WEIGHTS_INDEX:
        return []
    directory = selection.checkpoint.parent
    return [directory / name for name in list_weight_files(ModelAssets(root / directory))]


def _download_from_hub(repo: str, subpath: PurePosixPath, revision: str | None, skips_onnx: bool) -> Source:
    is_file = subpath.suffix == ".onnx"
    directory = subpath.parent if is_file else subpath
    root = directory.parent if directory.name == ONNX_DIRECTORY else directory
    origin = str(repo / subpath)
    repository = _Repository(repo, revision, origin)
    names = [name.relative_to(root) for name in repository.files if name.is_relative_to(root)]
    if is_file and subpath not in repository.files:
        raise OnnxweldError(f"no such file here or on the Hugging Face Hub: {origin!r}")
    selection = select_files(names, subpath.relative_to(root), is_file=is_file, origin=origin, skips_onnx=skips_onnx)

    for name in (*selection.companions, *filter(None, [selection.checkpoint]), *selection.models):
        snapshot = repository.download(root / name)
    for file in sorted({root / name for name in _list_shards(snapshot / root, selection)} & repository.files):
        repository.download(file)
    for name in selection.models:
        weights = {root / name.parent / location for location in list_weights_locations(snapshot / root / name)}
        for file in sorted(weights & repository.files):  # loading reports a missing one
            repository.download(file)
    return replace(_build_source(snapshot / root, selection), name=origin, commit=snapshot.name)


class _Repository:
    """A repository on the Hub or, if the Hub is unreachable, its files in the local cache."""

    def __init__(self, repo: str, revision: str | None, origin: str) -> None:
        import huggingface_hub

        self._repo, self._revision = repo, revision
        self._cached_snapshot: Path | None = None
        try:
            names = huggingface_hub.list_repo_files(repo, revision=revision)
        except Exception as error:  # the HTTP client's errors have no common base class with the library's
            try:
                self._cached_snapshot = Path(
                    huggingface_hub.snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[])
                )
            except OSError, ValueError:
                raise OnnxweldError(
                    f"{origin!r} is no local file or directory, and {_describe_hub_error(error)}"
                ) from error
            names = [file.relative_to(self._cached_snapshot).as_posix() for file in self._cached_snapshot.rglob("*")]
        self.files = {PurePosixPath(name) for name in names}

    def download(self, name: PurePosixPath) -> Path:
        """Download the file `name`, and return the snapshot directory that mirrors the repository."""
        import huggingface_hub

        if self._cached_snapshot:
            return self._cached_snapshot
        try:
            return Path(huggingface_hub.hf_hub_download(self._repo, str(name), revision=self._revision)).parents[
                len(name.parts) - 1
            ]
        except Exception as error:
            raise OnnxweldError(f"cannot download {str(self._repo / name)!r}: {_describe_hub_error(error)}") from error


def _describe_hub_error(error: Exception) -> str:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return "that Hugging Face Hub model is gated: accept its terms there, and run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "that Hugging Face Hub model has no such revision"
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return "the Hugging Face Hub has no such model that you may read (for a private one, run `hf auth login`)"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "the Hugging Face Hub is disabled by HF_HUB_OFFLINE"
    if isinstance(error, OSError) and error.strerror:
        return describe_os_error(error)
    return f"the Hugging Face Hub did not respond ({format_error(error)})"
