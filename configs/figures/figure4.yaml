# Figure 4: the regularised model of App. A and E.
# "guess" marks a setting that the paper's text does not give.
weights: [[2, -3]]
bias: [5]
target: [10]
data:
  standard: {mean: [0, 0], covariance: [[1, 0], [0, 1]]}
  correlated: {mean: [0, 0], covariance: [[4.04, -7.8], [-7.8, 17.0]]}
reference: [-3, 0.5]  # guess
limits: [-7, 7]  # guess
columns: 3
panels:
  - {model: regularised}
  - {model: regularised, data: standard, precision: 0.1, gamma: 1}  # L and γ are guesses
  - {model: regularised, data: standard, precision: 10, gamma: 1}  # L and γ are guesses
  - {model: regularised, data: correlated, precision: 0, gamma: 1}  # L and γ are guesses
  - {model: regularised, data: correlated, precision: 1, gamma: 1}  # guess: as Figure 1b
  - {model: regularised, data: correlated, precision: 10, gamma: 10}  # L and γ are guesses
