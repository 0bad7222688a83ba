"""The machine: devices, files, limits, processes and W&B."""
