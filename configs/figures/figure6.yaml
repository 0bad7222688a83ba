# "guess" marks a setting that the paper's text does not give.
title: "Figure 6: Cats vs Dogs"
# The first that exists is used. guess: the architectures, and a prior over all three channels
checkpoints: [checkpoints/cats-vs-dogs-vae, checkpoints/cats-vs-dogs]
train:
  - cfimg train --config cats_vs_dogs
  - cfimg train --config cats_vs_dogs_vae
seed: 0  # draws the references, which the paper does not name
pairs: [[dog, cat], [dog, cat], [dog, cat], [cat, dog], [cat, dog], [cat, dog]]
confidence: 0.99
search: adam
steps: {adam: 40, paper-adam: 1000}
maps: true
rows:  # guess: App. I gives no α or weight, so these are Figure 2's
  - {method: wachter, loss_weight: 1000}
  - {method: joint, alpha: 0.99, loss_weight: 1000}
  - {method: joint, alpha: 0.3, loss_weight: 100}
  - {method: vae, loss_weight: 1000}
  - {method: wachter, robust: 0.06, search: adam, steps: 32}  # not in the paper
  - {method: graft}  # nor is this
