"""Options, the dashboard, log lines and exit codes."""
