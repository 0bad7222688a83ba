"""Reading, preprocessing and splitting datasets."""
