# CIFAR-10 with all its labels, as the IAM authors' script trains it. Hours on a GPU.
base: ssl/cifar10-full
evaluate_every: 391 # an epoch, since the paper reports the best one
label_smoothing: 0.1
model: {name: wrn-22-8-relu} # what their code builds when it is asked for WRN-16-8
optimizer: {nesterov: false, decay_on: all, schedule: step}
iam: {noise: 0.05}
iam-s: {noise: 0.05}
