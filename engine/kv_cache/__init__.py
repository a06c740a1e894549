"""The paged KV cache's bookkeeping: its layout, the block manager and the prefix cache. No torch."""
