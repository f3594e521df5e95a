# CIFAR-100 with few labels, as the IAM authors' FixMatch script trains it. Days on a GPU.
base: ssl/iam-cifar10
data: {source: cifar100, labels: 2500}
