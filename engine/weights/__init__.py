"""Finding and reading weights: the Hub, safetensors, quantized formats and LoRA adapters."""
