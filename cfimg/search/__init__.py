"""Search algorithms. Each maps a `SearchProblem` and its options to a `Solution`."""
