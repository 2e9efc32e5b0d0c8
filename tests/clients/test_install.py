"""Tests that each installation method provides the complete package and its dependencies."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[2]


def run_command(*command, cwd):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_wheel(directory):
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=directory)
    return next(directory.glob("onnxweld-*.whl"))


def get_git_url(directory):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, get_git_url])
def test_installed_package_optimizes_model_outside_checkout(tmp_path, source):
    venv_directory = tmp_path / "venv"
    venv.create(venv_directory, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", venv_directory / "bin/python")
    run_command(*pip, "install", "--no-compile", source(tmp_path), cwd=tmp_path)

    (packages,) = venv_directory.glob("lib/*/site-packages")
    data_files = run_command("git", "ls-files", "onnxweld", ":!*.py", cwd=ROOT / "src").split()
    assert "onnxweld/py.typed" in data_files
    assert [name for name in data_files if not (packages / name).is_file()] == []

    arguments = ("optimize", "Xenova/all-MiniLM-L6-v2", "-o", "fast", "--report", "report.html")
    stdout = run_command(venv_directory / "bin/onnxweld", *arguments, cwd=tmp_path)
    assert "attention 6/6" in stdout
    assert "NOT VERIFIED" not in stdout
    assert (tmp_path / "fast/onnx/model.onnx").is_file()
    assert "<svg" in (tmp_path / "report.html").read_text(encoding="utf-8")
