"""Text to token ids and back: the tokenizer, chat templates, truncation and the bytes of each token."""
