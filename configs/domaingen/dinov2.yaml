# Your own images from several domains, on a frozen DINOv2. Name their DOMAIN/CLASS/image folder or manifest in data.source.
task: domaingen
steps: 0 # the head is fitted; with some steps, any method trains it on
compile: false
log_every: 20
evaluate_every: 100
data: {val: null, test: null}
model: {name: vit_small_patch14_dinov2.lvd142m, pretrained: true, frozen: true, fit_head: auto}
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0.01, schedule: cosine}
