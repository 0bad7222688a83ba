# How α trades the size of the change against the oracle's agreement, for each method.
program: generate.py
method: grid
metric:
  name: oracle
  goal: maximize
parameters:
  method:
    values: [joint, class]
  alpha:
    values: [0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --checkpoint=fashion-mnist
  - --split=validation
  - --limit=256
  - --target=random
  - --wandb.media=public
  - ${args}
