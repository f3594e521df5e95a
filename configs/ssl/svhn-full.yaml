# SVHN with all its labels, on a WRN-28-10 with a cosine rate. Hours on a GPU.
base: ssl/cifar10-full
steps: 114600 # 200 epochs
data: {source: svhn, flip: false}
model: {name: wrn-28-10}
