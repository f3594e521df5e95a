# CIFAR-100 with all its labels, as the IAM authors' script trains it. Hours on a GPU.
base: ssl/iam-cifar10-full
data: {source: cifar100}
iam: {beta: 10.0}
iam-s: {rho: 0.5}
