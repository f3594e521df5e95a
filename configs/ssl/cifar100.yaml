# CIFAR-100 by FixMatch's published protocol. Days on a GPU.
base: ssl/cifar10
data: {source: cifar100, labels: 2500}
model: {name: wrn-28-8}
optimizer: {weight_decay: 1e-3}
iam-s: {rho: 0.5}
