"""What the tests share: tiny models, fakes, and ways to run the command."""
