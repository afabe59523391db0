"""How a build runs on this machine: preflight checks, child processes, progress and errors."""
