# ImageNet, as the IAM authors describe it. Name its folder in data.source. Days on several GPUs.
base: ssl/imagenet-full
method: iam-s
steps: 125200 # 200 epochs
batch_size: 2048
evaluate_every: 626
perturbation: local
sync_batchnorm: false
label_smoothing: 0.1
optimizer: {lr: 0.5, nesterov: false, decay_on: all}
