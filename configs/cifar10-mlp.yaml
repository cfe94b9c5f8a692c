# Lipton, Wang and Smola (2018) on CIFAR-10, with their MLP and their training settings.
# Add `--corrections+ retrained --estimators+ bbse-hard` for their own recipe.
data: {name: cifar10, target_rows: 10000}
network: mlp
train: {epochs: 10, batch_size: 64, optimizer: sgd, learning_rate: 0.1, schedule: constant}
# By now the MLP has memorised many rows, and weights do little to those. Augmenting brings new ones.
finetune: {epochs: 2, batch_size: 256, optimizer: sgd, learning_rate: 0.1, augment: true}
target:
  - {kind: tweak-one, values: [0.1, 0.3, 0.5, 0.7, 0.9]}
  - {kind: dirichlet, values: [10, 1, 0.1, 0.01]}
corrections: [unweighted, extra-epochs, reweighted, corrected, true-weights, commonest]
seeds: 10
