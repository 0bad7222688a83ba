# The classifier's training, judged on validation images.
program: train.py
method: random
run_cap: 12
metric:
  name: classifier/validation_balanced_accuracy
  goal: maximize
parameters:
  classifier.lr:
    distribution: log_uniform_values
    min: 3.0e-4
    max: 1.0e-2
  classifier.weight_decay:
    distribution: log_uniform_values
    min: 1.0e-3
    max: 0.3
  classifier.epochs:
    values: [3, 6, 9]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config=fashion_mnist
  - --oracle.architecture=none
  - --vae.epochs=0
  - --denoiser.epochs=0
  - ${args}
