# ssl/dinov2, and then SoftMatch with LoRA. A fifth of the labels is held out, and picks the step, which may be 0.
base: ssl/dinov2
method: softmatch # under a threshold, rare classes get no pseudo-labels and are lost
steps: 100
batch_size: 16
checkpoint_every: 50
data: {val: 0.2, unlabeled_ratio: 2}
model: {fit_head: propagate, frozen: false, lora: 8, freeze_batchnorm: true}
optimizer: {lr: 5e-4, warmup: 10}
softmatch: {momentum: 0.9}
fixmatch: {threshold: 0.7}
