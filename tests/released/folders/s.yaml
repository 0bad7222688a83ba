program: generate.py
method: grid
parameters:
  alpha: {values: [0.5]}
  method: {value: joint}
  limit: {value: 1}
  evidence: {value: false}
