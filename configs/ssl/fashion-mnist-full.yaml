# Fashion-MNIST with all its labels, on a WRN-28-10 with a cosine rate. Hours on a GPU.
base: ssl/cifar10-full
steps: 93800 # 200 epochs
data: {source: fashion-mnist, image_size: 28}
model: {name: wrn-28-10}
