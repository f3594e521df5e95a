# Fashion-MNIST with all its labels, by the IAM paper and its code. Hours on a GPU.
base: ssl/iam-cifar10-full
steps: 93800 # 200 epochs
evaluate_every: 469
data: {source: fashion-mnist, image_size: 28}
model: {name: wrn-34-10-relu} # what their code builds when it is asked for WRN-28-10
optimizer: {weight_decay: 1e-3}
