"""OpenAI's batch files, with vLLM's additions: requests in, and replies out."""
