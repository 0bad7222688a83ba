# Table 1. The paper gives none of its settings: those marked as guesses are cfimg's.
seed: 0
counterfactuals: 3000
confidence: 0.5  # CARLA's: the predicted class
validity: 0.99  # a row's settings have the least l2 of those that reach this
tuning_references: 300  # from the validation tenth of the training rows
nodes: 10000  # guess: FACE's graph is a seeded draw of the training rows
classifier:  # guess: App. G.3's layers, with the classes weighed equally
  hidden: [50, 20]
  epochs: 20
  batch_size: 256
  lr: 0.01
  weight_decay: 0.01
grids:  # guess
  alpha: [0.3, 0.5, 0.7, 0.9, 0.99]
  diversity_weight: [0.5, 1.0, 2.0]
  neighbours: [5, 10, 20, 50, 200]
  draws: [64, 256]
# A row that is `against` another is that one with the joint prior's distance.
rows:
  Wachter: {method: wachter, search: adam, tune: []}
  Wachter (Ours): {method: joint, search: adam, tune: [alpha], against: Wachter}
  DiCE: {method: wachter, search: dice, count: 3, tune: [diversity_weight]}
  DiCE (Ours): {method: joint, search: dice, count: 3, tune: [alpha, diversity_weight], against: DiCE}
  FACE: {method: wachter, search: face, tune: [neighbours]}
  FACE (Ours): {method: joint, search: face, tune: [alpha, neighbours], against: FACE}
  Growing Spheres: {method: wachter, search: spheres, tune: [draws]}
  Growing Spheres (Ours): {method: joint, search: spheres, tune: [alpha, draws], against: Growing Spheres}
  C-CHVAE: {method: vae, search: spheres, tune: [draws]}
# The paper's l2, l∞, yNN, redundancy, diversity and seconds, for the rows in the order above.
tables:
  adult:
    - [0.009, 0.081, 0.058, 4.910, null, 0.758]
    - [0.018, 0.069, 0.115, 3.872, null, 0.280]
    - [0.028, 0.088, 0.137, 3.703, 0.101, 0.007]
    - [0.039, 0.123, 0.191, 3.870, 0.121, 0.650]
    - [2.201, 0.891, 0.612, 3.789, null, 22.175]
    - [2.444, 0.842, 0.877, 4.358, null, 15.439]
    - [1.057, 0.684, 0.137, 3.920, null, 0.002]
    - [1.553, 0.694, 0.159, 4.400, null, 0.036]
    - [0.206, 0.279, 1.000, 9.111, null, 0.002]
  rice:
    - [0.091, 0.118, 0.18, 2.466, null, 0.010]
    - [0.122, 0.121, 0.415, 2.878, null, 0.005]
    - [0.082, 0.184, 0.104, 3.114, 0.074, 0.471]
    - [0.115, 0.196, 0.326, 1.762, 0.055, 0.587]
    - [0.691, 0.125, 0.747, 4.1, null, 0.405]
    - [0.258, 0.255, 1.000, 6.3, null, 0.425]
    - [0.110, 0.209, 0.061, 2.991, null, 0.005]
    - [0.119, 0.213, 0.156, 3.703, null, 0.039]
    - [0.192, 0.241, 0.502, 2.332, null, 0.080]
  heloc:
    - [0.069, 0.053, 0.112, 1.788, null, 0.232]
    - [0.078, 0.079, 0.186, 6.948, null, 0.048]
    - [0.059, 0.082, 0.161, 9.869, 0.104, 0.477]
    - [0.088, 0.112, 0.340, 11.465, 0.0854, 0.506]
    - [1.054, 0.701, 0.729, 13.863, null, 2.873]
    - [1.172, 0.735, 0.992, 16.535, null, 2.109]
    - [0.074, 0.112, 0.147, 14.986, null, 0.003]
    - [0.086, 0.120, 0.152, 15.243, null, 0.061]
    - [1.524, 0.635, 0.997, null, null, 0.489]
  give-me-some-credit:
    - [0.006, 0.018, 0.289, 7.558, null, 0.005]
    - [0.010, 0.053, 0.341, 7.214, null, 0.589]
    - [0.072, 0.155, 0.737, 7.437, 0.170, 0.872]
    - [0.092, 0.148, 0.772, 7.879, 0.127, 0.533]
    - [0.625, 0.530, 0.993, 8.154, null, 1.792]
    - [0.668, 0.542, 1.000, 8.399, null, 3.697]
    - [0.006, 0.044, 0.258, 7.055, null, 0.003]
    - [0.013, 0.071, 0.403, 7.036, null, 0.148]
    - [0.491, 0.467, 1.000, 9.401, null, 0.001]
