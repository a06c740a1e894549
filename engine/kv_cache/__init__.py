"""The paged KV cache's bookkeeping: the block manager, the radix tree and recurrent states. No torch."""
