# "guess" marks a setting that the paper's text does not give.
title: "Figure 5: MNIST"
checkpoints: [mnist]  # guess: the architectures, and the prior's rank
seed: 0  # draws the references, which the paper does not name
pairs:
  - [9, 4]
  - [7, 9]
  - [2, 8]
  # The rest are not named in the paper.
  - [3, 5]
  - [0, 6]
  - [1, 7]
  - [5, 3]
  - [4, 9]
confidence: 0.99
search: adam
steps: {adam: 200, paper-adam: 1000}
maps: false
rows:  # only paper-adam uses loss_weight
  - {method: wachter, loss_weight: 100000}  # G.1's weight of 1e-5 on the distance
  - {method: joint, alpha: 0.99, loss_weight: 1000}  # guess: G.1's 1e3 and 1e2 go with the two α
  - {method: joint, alpha: 0.3, loss_weight: 100}
  - {method: vae, loss_weight: 1000}  # guess
