# ssl/dinov2, and then FixMatch with LoRA. A fifth of the labels is held out, and picks the step, which may be 0.
base: ssl/dinov2
method: fixmatch
steps: 100
batch_size: 16
checkpoint_every: 50
data: {val: 0.2, unlabeled_ratio: 2}
model: {frozen: false, lora: 8, freeze_batchnorm: true}
optimizer: {lr: 1e-3, warmup: 10}
fixmatch: {threshold: 0.7}
