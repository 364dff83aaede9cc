"""Time two designs of attention for a batch on a shared prefix, and mlx-lm's padded batch.

Each design computes one decode step of attention alone, in the shape of Qwen3-4B.
"""

import statistics

import mlx.core as mx

from needle.workers.inference.timing import measure_seconds

LAYER_COUNT, HEAD_COUNT, KV_HEAD_COUNT, HEAD_SIZE = 36, 32, 8, 128
PREFIX_LENGTH = 2048
SCALE = HEAD_SIZE**-0.5


def create_array(*shape):
    return mx.random.normal((*shape, HEAD_SIZE)).astype(mx.bfloat16)


def create_kv(batch_size, length):
    return [create_array(batch_size, KV_HEAD_COUNT, length) for _ in range(2)]


def prepare_pool(batch_size, suffix_length):
    """One fused call over all sequences' tokens, with a mask. Needle uses this design."""
    keys, values = create_kv(1, PREFIX_LENGTH + batch_size * suffix_length)
    owners = (mx.arange(keys.shape[2]) - PREFIX_LENGTH) // suffix_length
    mask = (mx.arange(keys.shape[2]) < PREFIX_LENGTH) | (owners == mx.arange(batch_size)[:, None])
    return lambda queries: mx.fast.scaled_dot_product_attention(
        queries.swapaxes(0, 2), keys, values, scale=SCALE, mask=mask
    ).swapaxes(0, 2)


def prepare_slots(batch_size, suffix_length):
    """Prefix and suffix scores under one softmax. The scores are rounded to 16 bits."""
    prefix_keys, prefix_values = create_kv(1, PREFIX_LENGTH)
    keys, values = create_kv(batch_size, suffix_length)
    mask = mx.ones((batch_size, 1, 1, suffix_length), mx.bool_)

    def multiply_shared(rows, matrix):
        product = rows.swapaxes(0, 1).flatten(1, 2) @ matrix[0]
        return mx.unflatten(product, 1, (batch_size, -1)).swapaxes(0, 1)

    def attend(queries):
        rows = (queries * SCALE).reshape(batch_size, KV_HEAD_COUNT, -1, HEAD_SIZE)
        prefix_scores = multiply_shared(rows, prefix_keys.swapaxes(2, 3))
        scores = mx.where(mask, rows @ keys.swapaxes(2, 3), -mx.inf)
        weights = mx.softmax(mx.concatenate([prefix_scores, scores], -1), -1, precise=True)
        prefix_weights, weights = mx.split(weights, [PREFIX_LENGTH], -1)
        output = multiply_shared(prefix_weights, prefix_values) + weights @ values
        return output.reshape(queries.shape)

    return attend


def prepare_copies(batch_size, suffix_length):
    """A copy of the prefix for each sequence, with a padding mask, as in mlx-lm."""
    keys, values = create_kv(batch_size, PREFIX_LENGTH + suffix_length)
    mask = mx.ones((batch_size, 1, 1, keys.shape[2]), mx.bool_)
    return lambda queries: mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=SCALE, mask=mask
    )


def measure_design(prepare, batch_size, suffix_length):
    layers = [prepare(batch_size, suffix_length) for _ in range(LAYER_COUNT)]
    queries = create_array(batch_size, HEAD_COUNT, 1)

    def run_step():
        output = queries
        for attend in layers:
            output = attend(output)
        return output

    return statistics.median(measure_seconds(run_step) for _ in range(9))


def main():
    print("| Sequences | Tokens after the prefix | One pool | Prefix plus slots | Copies |")
    print("| --- | --- | --- | --- | --- |")
    for batch_size, suffix_length in (8, 128), (32, 128), (8, 1024), (32, 1024):
        cells = [
            f"{1000 * measure_design(prepare, batch_size, suffix_length):.1f} ms"
            for prepare in (prepare_pool, prepare_slots, prepare_copies)
        ]
        print(f"| {batch_size} | {suffix_length:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
