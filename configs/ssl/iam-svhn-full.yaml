# SVHN with all its labels, by the IAM paper and its code. Hours on a GPU.
base: ssl/iam-cifar10-full
steps: 114600 # 200 epochs
evaluate_every: 573
data: {source: svhn} # their code mirrors the digits too
model: {name: wrn-34-10-relu} # what their code builds when it is asked for WRN-28-10
