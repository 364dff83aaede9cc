"""Which sequences are in each forward pass, and which get KV cache memory."""
