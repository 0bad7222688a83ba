"""The interpretable image edits that `audit` evaluates."""
