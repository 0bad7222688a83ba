# The rank of the joint prior's covariance, around the shipped classifier.
program: train.py
method: grid
metric:
  name: oracle
  goal: maximize
parameters:
  prior.rank:
    values: [4, 16, 32, 64, 128, 256]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config=fashion_mnist
  - --keep=fashion-mnist
  - --vae.epochs=0
  - --check.images=256
  - --check.method=joint
  - ${args}
