"""Local sweeps: the trials of a W&B sweep file, their directory, and their comparison."""
