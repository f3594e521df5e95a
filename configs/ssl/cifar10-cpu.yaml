# The small size of ssl/cifar10-fast, with 1,000 labels. Minutes on a CPU.
base: ssl/cifar10-fast
steps: 4400
compile: false # so small a network does not repay it
checkpoint_every: 500
data: {labels: 1000}
model: {name: strided-cnn-32}
