# The model and the camera of `labelshift demo`, over ten seeds and beside a blur. It needs no download.
data: {name: digits, noise: 0.8, validation_share: 0.3, target_rows: 2000}
network: mlp
train: {epochs: 6, learning_rate: 0.002}
target:
  - {kind: tweak-one, values: [0.6]}
changes: [none, contrast, blur]
corrections: [unweighted, corrected, adapted]
seeds: 10
