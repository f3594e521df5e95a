# CIFAR-10 with 1,000 labels and a small network, sized for a CPU.
base: ssl/cifar10
steps: 2000
batch_size: 32
ema: 0.99
log_every: 50
evaluate_every: 500
checkpoint_every: 250
data: {labels: 1000, unlabeled_ratio: 3}
model: {name: cnn-16}
optimizer: {lr: 0.05, weight_decay: 1e-3}
