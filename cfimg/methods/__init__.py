"""Counterfactual methods. Each defines a `Geometry`, or maps a `Problem` to a `Solution`."""
