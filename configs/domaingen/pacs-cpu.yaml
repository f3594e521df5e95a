# PACS at 160 pixels on a ResNet-18. A run of erm takes a quarter of an hour on one core without bf16.
base: domaingen/pacs
steps: 600
batch_size: 8
log_every: 20
evaluate_every: null # scoring takes as long as 100 steps of erm, and the rate falls to 0
checkpoint_every: 100
data: {image_size: 160, unlabeled_ratio: 1, strong_labeled: true, cutout: false}
model: {name: resnet18.tv_in1k, fit_head: probe, freeze_share: 0.5, freeze_batchnorm: false}
optimizer: {lr: 3e-4, schedule: cosine, warmup: 10}
fixmatch: {threshold: 0.7}
iam: {beta: 1.0, rho: 0.01, carry: true, subsample: 4}
sft: {targets: projected, train_on: all, alpha: 100.0, frozen: auto, every: 4}
swad: {every: 40, opens_after: 1}
