# ImageNet on a ResNet-50, for 100 epochs. Name its folder in data.source. Days on several GPUs.
base: ssl/cifar10-full
steps: 500500 # 100 epochs
batch_size: 256
evaluate_every: 5005
data:
  source: null
  image_size: 224
  resize: crop
  augment: [{RandomResizedCrop: {size: [224, 224], area_for_downscale: image}}, HorizontalFlip]
model: {name: resnet50}
optimizer: {weight_decay: 1e-4}
iam-s: {rho: 0.2}
