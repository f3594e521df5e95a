# Your own images, few of them labeled, on a frozen DINOv2. Name them in data.source, and the rest in data.unlabeled.
task: ssl
steps: 0 # the head is fitted; with some steps, any method trains it on
batch_size: 32
ema: null
compile: false
log_every: 20
evaluate_every: 100
data: {image_size: 224}
model: {name: vit_small_patch14_dinov2.lvd142m, pretrained: true, frozen: true, fit_head: auto}
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0.01, schedule: cosine}
