"""What every other folder shares: options, status, errors, signals and atomic files."""
