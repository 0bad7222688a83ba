"""The public functions: `explain`, `score`, `audit`, `plot`, `save` and `export`."""
