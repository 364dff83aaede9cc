"""From logits to tokens and parsed output: sampling, grammars and drafts."""
