"""From logits to tokens: logits processors, the sampler, logprobs, stop checks and label scoring."""
