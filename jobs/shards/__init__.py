"""`--shard I/N`: independent processes that each run a part of one job. docs/shards.md has the protocol."""
