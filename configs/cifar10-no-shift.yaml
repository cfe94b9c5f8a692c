# What does correcting cost when nothing has shifted?
data: {name: cifar10}
network: cnn
train: {epochs: 6, learning_rate: 0.005, schedule: one-cycle, augment: true}
finetune: {epochs: 1, learning_rate: 0.001, augment: true}
target:
  - {kind: none}
corrections: [unweighted, extra-epochs, reweighted, corrected, true-weights]
seeds: 5
