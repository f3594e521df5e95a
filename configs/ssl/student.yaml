# The small model that `lowland distill` trains on a finished run's answers.
task: ssl
steps: 1500
batch_size: 64
ema: null
compile: false
log_every: 50
evaluate_every: null
checkpoint_every: 100
data: {image_size: 96, unlabeled_ratio: 1}
model: {name: resnet18.a1_in1k, pretrained: true}
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05, schedule: cosine, warmup: 50}
