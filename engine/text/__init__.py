"""Between text and tokens: the tokenizer, chat templates and streaming detokenization."""
