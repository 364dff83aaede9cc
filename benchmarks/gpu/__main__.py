"""Time Needle's engine against mlx-lm on a GPU, on random weights in the shape of Qwen3-4B."""

import argparse
import sys
from importlib.metadata import version

import mlx.core as mx
import mlx.nn as nn

from benchmarks.gpu.workloads import WORKLOADS, Workbench
from needle.workers.inference import device
from needle.workers.inference.loading.weights import configure_mlx
from tests import tiny

QWEN3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rope_theta": 5_000_000,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}


def create_model(shape, bits):
    model = tiny.create_model(tiny.create_config("qwen3", **shape))
    model.set_dtype(mx.bfloat16)
    if bits < 16:
        nn.quantize(model, group_size=64, bits=bits)
    for layer in *model.layers, model:  # Layer by layer, because the initial values are float32.
        mx.eval(layer.parameters())
    return model


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", choices=(4, 16), default=(4, 16))
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    if device.is_cpu():
        sys.exit("This benchmark needs MLX's Metal or CUDA back end, but the device is a CPU.")
    configure_mlx()
    mx.set_cache_limit(device.get_memory_bytes())  # MLX's default, which suits mlx-lm best.
    print(f"{device.describe_device()}, mlx {version('mlx')}, mlx-lm {version('mlx-lm')}\n")
    print("| Work | Bits | mlx-lm | Needle | Ratio |\n| --- | --- | --- | --- | --- |")
    for bits in arguments.bits:
        workbench = Workbench(create_model(QWEN3_4B, bits))
        for name in arguments.only:
            for label, unit, baseline, result in WORKLOADS[name](workbench):
                cells = f"{baseline:,.1f} {unit} | {result:,.1f} {unit} | {baseline / result:.2f}x"
                print(f"| {label} | {bits} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
