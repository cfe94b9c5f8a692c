# The shifts of cifar10-mlp.yaml, with a small CNN.
data: {name: cifar10, target_rows: 10000}
network: cnn
train: {epochs: 6, learning_rate: 0.005, schedule: one-cycle, augment: true}
finetune: {epochs: 1, learning_rate: 0.001, augment: true}
target:
  - {kind: tweak-one, values: [0.1, 0.3, 0.5, 0.7, 0.9]}
  - {kind: dirichlet, values: [10, 1, 0.1, 0.01]}
corrections: [unweighted, extra-epochs, reweighted, corrected, true-weights, commonest]
seeds: 5
