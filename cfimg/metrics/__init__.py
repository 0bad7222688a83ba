"""Metrics of counterfactuals, and the verdict that summarizes them."""
