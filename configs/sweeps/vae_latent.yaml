# The size of the VAE's code, around the shipped classifier.
program: train.py
method: grid
metric:
  name: oracle
  goal: maximize
parameters:
  vae.latent:
    values: [4, 8, 16, 32, 64]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config=fashion_mnist
  - --keep=fashion-mnist
  - --check.images=256
  - --check.method=vae
  - ${args}
