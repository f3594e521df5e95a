# SVHN with all its labels, on the IAM paper's WRN-28-10. Hours on a GPU.
base: ssl/cifar10-full
steps: 114600 # 200 epochs
data: {source: svhn, flip: false}
model: {name: wrn-28-10}
