# CIFAR-100 by USB's protocol for a pretrained ViT-S, with timm's weights at 224 pixels in place of USB's own. For a GPU.
task: ssl
method: fixmatch
steps: 204800
batch_size: 8
ema: null
evaluate_every: 2048
data: {source: cifar100, labels: 200, unlabeled_ratio: 1, image_size: 224, flip: true, strong_ops: 3}
model: {name: vit_small_patch16_224.augreg_in1k, pretrained: true, drop_path: 0.2}
optimizer: {name: adamw, lr: 5e-4, weight_decay: 5e-4, decay_on: usb, layer_decay: 0.5, schedule: fixmatch, warmup: 5120}
