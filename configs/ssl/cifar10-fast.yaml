# CIFAR-10 from few labels and from scratch, for the least arithmetic: 0.15 PFLOPs.
task: ssl
method: remixmatch
steps: 8000
batch_size: 64
ema: 0.98
log_every: 200
evaluate_every: 2000
checkpoint_every: 2000
data: {source: cifar10, labels: 250, image_size: 32, flip: true, unlabeled_ratio: 2, strong_ops: 1, cutout: false, strong_labeled: true}
model: {name: strided-cnn-48}
optimizer: {name: muon, lr: 0.05, momentum: 0.8, weight_decay: 0.1, schedule: linear}
fixmatch: {threshold: 0.7} # a run this short seldom gets as confident as 0.95
iam: {carry: true, subsample: 4}
softmatch: {momentum: 0.99}
freematch: {momentum: 0.99}
