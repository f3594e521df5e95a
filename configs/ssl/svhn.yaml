# SVHN by FixMatch's published protocol. Hours on an H100.
base: ssl/cifar10
data: {source: svhn, labels: 250, flip: false}
