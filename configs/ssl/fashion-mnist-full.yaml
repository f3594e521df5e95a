# Fashion-MNIST with all its labels, on the IAM paper's WRN-28-10. Hours on a GPU.
base: ssl/cifar10-full
steps: 93800 # 200 epochs
data: {source: fashion-mnist, image_size: 28}
model: {name: wrn-28-10}
