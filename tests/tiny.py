"""Tiny models with random weights, and a way to force their output."""

import copy
import importlib
import json
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from needle.messages import GenerationRequest, Turn

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
# The minimum that selects the Qwen dialect. The real templates are in the external test data.
QWEN = "{# # Tools\\n\\nYou may call ... <args-json-object> #}" + CHATML
MARKERS = ["tool_call", "tool_response", "think"]
TEXT = (
    'You may call one or more functions. {"name": "add", "arguments": {"a": 1, "b": "two"}}\n'
    '{"type": "function", "description": "integer string object properties required"} '
    "system user assistant the weather in Paris is sunny"
)
# Architectures with a sliding window, recurrent layers or experts.
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
SHAPES = {
    "gpt_oss": WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": {
        "layer_types": WINDOWED["layer_types"] * 2,
        "sliding_window": 32,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 448,
        "hidden_size_per_layer_input": 8,
    },
    "qwen3_5": {
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 64,
        "block_multiple_of": 16,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
    "qwen3_moe": EXPERTS,
    "gemma3_text": {"sliding_window": 32, "sliding_window_pattern": 2},  # It is not packed.
}
SHAPES["qwen3_5_moe"] = SHAPES["qwen3_5"] | EXPERTS
SHAPES["qwen3_next"] = SHAPES["qwen3_5_moe"] | {
    "linear_conv_kernel_dim": 4,
    "partial_rotary_factor": 0.25,
}
SHAPES["lfm2_moe"] = SHAPES["lfm2"] | EXPERTS | {"use_expert_bias": False, "num_dense_layers": 1}


def write_tokenizer(model_directory, *, template=QWEN, markers=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *markers])
    # As in Qwen's own tokenizer, these are added tokens that are not flagged as special.
    names = [f"<{slash}{name}>" for name in MARKERS for slash in ("", "/")]
    tokenizer.add_tokens([AddedToken(name, special=False, normalized=False) for name in names])
    tokenizer.save(str(model_directory / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (model_directory / "tokenizer_config.json").write_text(
        json.dumps(tokenizer_config | {"chat_template": template})
    )
    return tokenizer


def create_config(kind, **overrides):
    config = {
        "model_type": kind,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000,
        "vocab_size": 448,  # Larger than the tokenizer's vocabulary, as in real models.
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
    }
    return config | SHAPES.get(kind, {}) | overrides


def create_model(config):
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config))).eval()
    if config["model_type"] == "lfm2":  # With tied embeddings, it would only repeat its input.
        model.model.embedding_norm.weight = mx.random.normal((config["hidden_size"],))
    return model


def build_model(
    model_directory,
    *,
    kind="qwen3",
    template=QWEN,
    markers=(),
    dtype=mx.float32,
    bits=None,
    **overrides,
):
    tokenizer = write_tokenizer(model_directory, template=template, markers=markers)
    config = create_config(kind, eos_token_id=tokenizer.token_to_id("<|im_end|>"), **overrides)
    model = create_model(config)
    if "lm_head" in model:
        # Greedy decoding must not start to think by chance: `max_new_tokens` would not limit it.
        model.lm_head.weight[tokenizer.token_to_id("<think>")] = 0
    model.set_dtype(dtype)
    if bits:
        nn.quantize(model, group_size=32, bits=bits)
        config["quantization"] = {"group_size": 32, "bits": bits}
    mx.save_safetensors(
        str(model_directory / "model.safetensors"), dict(tree_flatten(model.parameters()))
    )
    (model_directory / "config.json").write_text(json.dumps(config))
    return Path(model_directory)


def get_engine(agent):
    return agent.model._actor.engine


@contextmanager
def force_output(agent, *turns):
    """Bias a loaded model's logits so that its nth turn is `turns[n]`.

    The grammar, the drafts and the KV cache still apply. Probes, which would be random, do not.
    """
    runner, tokenizer = get_engine(agent).runner, get_engine(agent).tokenizer
    forward, ll_tokenizer = runner.forward, tokenizer.ll_tokenizer

    def get_forced_token(sequence, tokens):
        if not isinstance(sequence.job.request, GenerationRequest):
            return 0
        turn_index = sum(isinstance(entry, Turn) for entry in sequence.job.request.history)
        output_bytes = ll_tokenizer.decode_bytes(tokens[sequence.prompt_length :])
        remaining_bytes = turns[turn_index].encode()[len(output_bytes) :]
        for name, token in tokenizer.markers.items():
            if remaining_bytes.startswith(name.encode()):
                return token
        return ll_tokenizer.tokenize_bytes(remaining_bytes + b"<|im_end|>", parse_special=True)[0]

    def forward_with_bias(inputs):
        logits, biased_tokens = forward(inputs), []
        sequences = {each.segment: each for each in get_engine(agent).scheduler.sequences}
        for forward_input in inputs:
            segment = forward_input.segment
            prefix_tokens = segment.parent.tokens if segment.parent else []
            tokens = prefix_tokens + segment.tokens + forward_input.tokens
            if forward_input.device_token:
                token_ids, row = forward_input.device_token
                tokens[-1] = int(token_ids[row])
            for end in range(len(tokens) - forward_input.logit_count + 1, len(tokens) + 1):
                biased_tokens.append(get_forced_token(sequences[segment], tokens[:end]))
        if logits is None:
            return None
        bias = np.zeros(logits.shape, np.float32)
        bias[range(len(biased_tokens)), biased_tokens] = 50
        # If the grammar masks that token, prefer the one that ends the JSON object.
        bias[:, ll_tokenizer.tokenize_str("}")[0]] += 25
        return logits + mx.array(bias, logits.dtype)

    runner.forward = forward_with_bias
    agent.model.supports_scoring = False
    try:
        yield
    finally:
        del runner.forward, agent.model.supports_scoring


def format_qwen_call(name, arguments):
    arguments = (
        arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    )
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
