# A small study that needs no download.
data: {name: digits, noise: 0.8, validation_share: 0.3, target_rows: 2000}
network: mlp
train: {epochs: 6, learning_rate: 0.002}
finetune: {epochs: 2, learning_rate: 0.001}
target:
  - {kind: tweak-one, values: [0.1, 0.5, 0.9]}
seeds: 3
