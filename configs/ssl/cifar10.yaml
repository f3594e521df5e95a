# CIFAR-10 by FixMatch's published protocol. Hours on an H100.
task: ssl
method: fixmatch+iam
steps: 1048576
batch_size: 64
ema: 0.999
data: {source: cifar10, labels: 250, unlabeled_ratio: 7, image_size: 32, flip: true}
model: {name: wrn-28-2}
optimizer: {name: sgd, lr: 0.03, weight_decay: 5e-4, schedule: fixmatch}
fixmatch: {threshold: 0.95}
