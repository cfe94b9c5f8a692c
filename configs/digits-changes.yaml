# The images change along with the mix. It needs no download.
data: {name: digits, noise: 0.3, validation_share: 0.3, target_rows: 2000}
network: mlp
train: {epochs: 4, learning_rate: 0.002}
target:
  - {kind: tweak-one, values: [0.5]}
changes: [none, blur, contrast]
corrections: [unweighted, corrected, adapted]
seeds: 2
