program: generate.py
method: grid
metric: {name: new_view, goal: maximize}
parameters:
  alpha: {values: [0.3, 0.9]}
  method: {value: joint}
  limit: {value: 2}
  evidence: {value: false}
