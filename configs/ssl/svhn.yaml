# SVHN by FixMatch's published protocol. Days on a GPU.
base: ssl/cifar10
data: {source: svhn, labels: 250, flip: false}
