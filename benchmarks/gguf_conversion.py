"""Convert SmolLM2's weights to GGUF, so that llama.cpp runs the same weights as MLX."""

import json
import subprocess

import gguf
import mlx.core as mx
import numpy as np


def convert_weights(model_directory, output_stem, precision, binary_directory):
    """Return the path of the GGUF file with this `precision`, creating it if it is missing."""
    f16_path, output_path = (
        output_stem.with_name(f"{output_stem.name}-{p}.gguf") for p in ("F16", precision)
    )
    if not f16_path.exists():
        _write_f16(model_directory, f16_path.with_suffix(".part"))
        f16_path.with_suffix(".part").replace(f16_path)
    if not output_path.exists():
        command = [binary_directory / "llama-quantize", f16_path, output_path, precision]
        subprocess.run(command, check=True, capture_output=True)
    return output_path


def _write_f16(model_directory, path):
    config, tokenizer, tokenizer_config = (
        json.loads((model_directory / f"{name}.json").read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    head_counts = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(head_counts["q"])
    writer.add_head_count_kv(head_counts["k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    token_types = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([token_types[token in control_tokens] for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer_config["chat_template"])
    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in mx.load(str(model_directory / "model.safetensors")).items():
        if head_count := head_counts.get(name.split(".")[-2].removesuffix("_proj")):
            # llama.cpp rotates neighbouring pairs, where the checkpoint pairs a head's two halves.
            weight = weight.reshape(head_count, 2, -1, weight.shape[1]).swapaxes(1, 2).flatten(0, 2)
        data = np.array(weight.astype(mx.float16 if weight.ndim == 2 else mx.float32))
        writer.add_tensor(tensor_names.get_name(name, try_suffixes=[".weight"]), data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
