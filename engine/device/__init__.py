"""What it takes to keep a device busy: staged inputs, recorded steps and swaps on their own stream."""
