# PACS at 96 pixels on a ResNet-18, sized for a CPU.
base: domaingen/pacs
steps: 300
batch_size: 16
log_every: 25
evaluate_every: 100
checkpoint_every: 50
data: {image_size: 96, unlabeled_ratio: 2}
model: {name: resnet18.a1_in1k}
optimizer: {lr: 3e-4}
sft: {targets: projected, train_on: all}
