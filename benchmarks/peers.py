"""Runs one peer optimizer, with the settings that its documentation recommends.

    python benchmarks/peers.py PEER SOURCE OUTPUT [SETTING ...]

Each peer runs in a separate process, so that its run time and memory can be measured.
"""

import argparse
import runpy
import sys
from collections.abc import Callable
from pathlib import Path


def run_ort_transformers(source, output_path, model_type, head_count, hidden_size):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, model_type, int(head_count), int(hidden_size), opt_level=0).save_model_to_file(output_path)


def run_onnxscript(source, output_path):
    import onnx_ir as ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    ir.save(optimize_for_ort(ir.load(source))[0], output_path)


def run_onnxslim(source, output_path):
    from onnxslim import slim

    slim(source, output_path)


def quantize_dynamic(source, output_path, **settings):
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    del model.graph.value_info[:]  # the quantizer transposes Gemm weights, and then fails on their stale shapes
    extra_options = {"DefaultTensorType": onnx.TensorProto.FLOAT, "EnableSubgraph": True}
    quantization.quantize_dynamic(model, output_path, per_channel=True, extra_options=extra_options, **settings)


def quantize_matmuls(source, output_path):
    """Run `quantize_dynamic` without the convolutions, which would be slower than in fp32."""
    quantize_dynamic(source, output_path, op_types_to_quantize=["MatMul", "Gemm", "Gather", "Attention"])


def quantize_static(source, output_path, samples_directory):
    import numpy as np
    from onnxruntime import quantization

    feeds = (dict(np.load(path)) for path in sorted(Path(samples_directory).glob("static-*.npz")))

    class FeedReader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quant_pre_process(source, output_path, skip_symbolic_shape=True)
    # `reduce_range` selects 7-bit weights, which the documentation recommends for CPUs without VNNI.
    settings = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    op_types = ["Conv", "MatMul", "Gemm", "Add", "Relu", "MaxPool"]
    try:
        quantization.quantize_static(
            output_path, f"{output_path}.part", FeedReader(), op_types_to_quantize=op_types, **settings
        )
    finally:
        Path(output_path).unlink()
    Path(f"{output_path}.part").rename(output_path)


def convert_to_ctranslate2(hub_id, output_path):
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(hub_id).convert(output_path, quantization="int8")


def quantize_matmul_nbits(source, output_path, bits, block_size):
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    settings = {"bits": int(bits), "block_size": int(block_size), "is_symmetric": True, "accuracy_level": 4}
    quantizer = nbits.MatMulNBitsQuantizer(source, algo_config=nbits.DefaultWeightOnlyQuantConfig(**settings))
    quantizer.process()
    quantizer.model.save_model_to_file(output_path)


def run_genai_builder(hub_id, output_path, precision):
    """Run onnxruntime-genai's model builder, with its option that returns only the last token's logits."""
    output_directory = Path(output_path).parent
    sys.argv[1:] = [
        "-m",
        hub_id,
        "-o",
        str(output_directory),
        "-p",
        precision,
        "-e",
        "cpu",
        "-c",
        str(output_directory / "cache"),
    ]
    sys.argv += ["--extra_options", "prune_lm_head=true", "hf_token=false"]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def convert_to_gguf(hub_id, output_path):
    """Write a Llama model as Q8_0 without a tokenizer, permuting Q and K for llama.cpp's interleaved rotary layout."""
    import gguf
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(hub_id, dtype="float32").requires_grad_(False)
    config, writer = model.config, gguf.GGUFWriter(output_path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    name_map, quantization_type = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, weight in model.named_parameters():
        array, name = weight.numpy(), name_map.get_name(name, try_suffixes=(".weight",))
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            array = array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 2:
            writer.add_tensor(name, gguf.quants.quantize(array, quantization_type), raw_dtype=quantization_type)
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


PEERS: dict[str, Callable[..., None]] = {
    "transformers": run_ort_transformers,
    "onnxscript": run_onnxscript,
    "onnxslim": run_onnxslim,
    "genai": run_genai_builder,
    "gguf": convert_to_gguf,
    "ctranslate2": convert_to_ctranslate2,
    "quantize_dynamic": quantize_dynamic,
    "quantize_matmuls": quantize_matmuls,
    "quantize_static": quantize_static,
    "matmul_nbits": quantize_matmul_nbits,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("source", help="an ONNX file or a Hub id, depending on the peer")
    parser.add_argument("output_path")
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    PEERS[arguments.peer](arguments.source, arguments.output_path, *arguments.settings)


if __name__ == "__main__":
    main()
