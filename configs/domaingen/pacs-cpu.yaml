# PACS at 96 pixels on a ResNet-18. A run takes 1 to 6 minutes on one core with bf16.
base: domaingen/pacs
steps: 120
batch_size: 8
log_every: 20
evaluate_every: 120 # scoring takes as long as 120 steps of erm
checkpoint_every: 60
data: {image_size: 96, unlabeled_ratio: 1}
model: {name: resnet18.a1_in1k, fit_head: probe, freeze_share: 0.5}
optimizer: {lr: 1e-3, schedule: cosine, warmup: 10}
fixmatch: {threshold: 0.7}
iam: {beta: 1.0, rho: 0.01, carry: true, subsample: 4}
sft: {targets: projected, train_on: all, alpha: 100.0}
swad: {every: 40, opens_after: 1}
