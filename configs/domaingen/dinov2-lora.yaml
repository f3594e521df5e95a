# domaingen/dinov2, and then LoRA. A tenth of each source domain is held out, and picks the step, which may be 0.
base: domaingen/dinov2
steps: 100
batch_size: 16
checkpoint_every: 50
data: {val: 0.1}
model: {fit_head: propagate, frozen: false, lora: 8}
optimizer: {lr: 5e-4, warmup: 10}
