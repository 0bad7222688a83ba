# Figure 1: Wachter's model above, and the joint prior below.
# "guess" marks a setting that the paper's text does not give.
weights: [[2, -3]]  # guess: Figure 4's model and target
bias: [5]
target: [10]
data:
  # guess: Figure 4's data, mirrored. As printed they lie along the model's weights, where the
  # two rows hardly differ and (b) does not leave the data as the text says.
  correlated: {mean: [0, 0], covariance: [[4.04, 7.8], [7.8, 17.0]]}
reference: [3, 7]  # guess
limits: [-13, 13]  # guess
columns: 4
panels:
  - {model: wachter}
  - {model: wachter, data: correlated, precision: 1, gamma: 1}  # Sec. 2.3
  - {model: wachter, data: correlated, precision: 0, gamma: 1}  # no weight on the target; γ is a guess
  - {model: wachter, data: correlated, precision: 1, gamma: 0.05}  # guess
  - {model: joint}
  - {model: joint, data: correlated, precision: 1, alpha: 0.7}  # guess
  - {model: joint, data: correlated, precision: 0, alpha: 0}  # Sec. 3: the data's own distribution
  - {model: joint, data: correlated, precision: 1, alpha: 0}  # guess
