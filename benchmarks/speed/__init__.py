"""Speed compared with the paper's search, other libraries and plain PyTorch."""
