# The built-in digits with 40 labels. Half a minute on a CPU.
base: ssl/cifar10
steps: 500
batch_size: 16
ema: 0.99
log_every: 25
evaluate_every: 125
checkpoint_every: 125
data: {source: digits, labels: 40, unlabeled_ratio: 3, image_size: 20, flip: false}
model: {name: cnn-8}
optimizer: {lr: 0.05, weight_decay: 1e-3}
