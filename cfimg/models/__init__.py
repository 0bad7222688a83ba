"""Networks as plain modules, and the wrapper around any classifier."""
