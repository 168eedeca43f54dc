"""Where and how work runs: devices, threads, memory and steps."""
