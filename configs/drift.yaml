# PriorTracker follows a stream whose class mix glides, and one whose mix jumps. No download.
data: {name: digits, noise: 0.5, validation_share: 0.3}
network: mlp
train: {epochs: 6, learning_rate: 0.002}
stream: {patterns: [drift, jumps], steps: 1000, batch_size: 10, period: 250, alpha: 0.5}
seeds: 3
