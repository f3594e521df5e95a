# CIFAR-100 with all its labels, on a WRN-16-8 with a cosine rate. Hours on a GPU.
base: ssl/cifar10-full
data: {source: cifar100}
iam: {beta: 10.0}
iam-s: {rho: 0.5}
