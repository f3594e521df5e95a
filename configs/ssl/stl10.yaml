# STL-10 by FixMatch's published protocol. Days on a GPU.
base: ssl/cifar10
data: {source: stl10, labels: 1000, image_size: 96}
model: {name: wrn-37-2}
