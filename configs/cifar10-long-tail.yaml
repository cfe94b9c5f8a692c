# Training and validation rows have a long tail, and the target is even.
data: {name: cifar10}
network: cnn
train: {epochs: 6, learning_rate: 0.005, schedule: one-cycle, augment: true}
finetune: {epochs: 1, learning_rate: 0.001, augment: true}
source:
  - {kind: long-tail, values: [10, 50, 100]}
target:
  - {kind: long-tail, values: [1]}
seeds: 5
