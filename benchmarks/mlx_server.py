"""`mlx_lm.server` with Needle's BLAS and dtype, which counts its forward passes and KV bytes."""

import json
from pathlib import Path

import mlx.core as mx
import mlx_lm
from mlx_lm import server

from benchmarks.workloads import WORK_DIRECTORY
from needle.workers.inference.cpu import blas


def load_model(model_directory, *arguments, **options):
    blas.install_openblas()
    mx.set_cache_limit(1 << 30)
    model, *rest = mlx_lm.load(str(Path(model_directory)), *arguments, **options)
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)
        mx.eval(model.parameters())
    return model, *rest


def main():
    counters, prompt_caches = {"passes": 0, "kv_bytes": 0}, []

    class EagerPromptCache(server.LRUPromptCache):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            prompt_caches.append(self)

        def insert_cache(self, model, tokens, prompt_cache, **options):
            # An unevaluated entry keeps the KV of its entire batch alive, which exhausts 24 GiB.
            mx.eval([layer.state for layer in prompt_cache])
            super().insert_cache(model, tokens, prompt_cache, **options)

    class CountingBatchGenerator(server.BatchGenerator):
        def next(self):
            responses = super().next()
            kv_bytes = self.prompt_cache_nbytes + sum(cache.nbytes for cache in prompt_caches)
            counters["passes"] += 1
            counters["kv_bytes"] = max(counters["kv_bytes"], kv_bytes)
            (WORK_DIRECTORY / "counters.new").write_text(json.dumps(counters))
            (WORK_DIRECTORY / "counters.new").replace(WORK_DIRECTORY / "counters.json")
            return responses

    server.load = load_model
    server.LRUPromptCache, server.BatchGenerator = EagerPromptCache, CountingBatchGenerator
    # With the default backlog of 5, some of 32 concurrent connections are reset.
    server.ThreadingHTTPServer.request_queue_size = 128
    server.main()


if __name__ == "__main__":
    main()
