"""Writes the models in this directory. Run it with tests/ on the path, and with onnxweld 0.1.0 (commit 3076038)."""

from pathlib import Path

from graphs import build_decoder, build_encoder

import onnxweld

if __name__ == "__main__":
    output_directory = Path(__file__).parent
    onnxweld.optimize(build_decoder(1), padding="right").save(output_directory / "right_padded.onnx")
    onnxweld.optimize(build_encoder(1), pool="mean", precision="int8", verify=False).save(
        output_directory / "pooled_int8.onnx"
    )
