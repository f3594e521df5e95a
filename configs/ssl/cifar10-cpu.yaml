# CIFAR-10 with 1,000 labels and a small network, sized for a CPU.
base: ssl/cifar10
steps: 6000
batch_size: 32
ema: 0.998
log_every: 100
evaluate_every: 2000
checkpoint_every: 500
compile: false # so small a network does not repay it
data: {labels: 1000, unlabeled_ratio: 2, strong_ops: 1}
model: {name: cnn-16}
optimizer: {lr: 0.05, weight_decay: 2e-3}
fixmatch: {threshold: 0.85}
softmatch: {momentum: 0.99}
freematch: {momentum: 0.99}
iam: {rho: auto, carry: true, subsample: 4}
