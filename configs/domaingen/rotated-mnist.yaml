# RotatedMNIST by DomainBed's published protocol. An hour or more a run on a CPU. data.source names MNIST.
task: domaingen
method: sft
steps: 5001
batch_size: 64
log_every: 100
evaluate_every: 100
checkpoint_every: 100
data:
  source: hf:ylecun/mnist
  make: RotatedMNIST
  image_size: 28
  augment: []
  flip: false
model: {name: mnist-cnn}
optimizer: {name: adam, lr: 1e-3}
sft: {targets: refiner, train_on: one}
swad: {every: 100}
