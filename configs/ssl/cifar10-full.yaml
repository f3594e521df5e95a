# CIFAR-10 with all its labels, on a WRN-16-8 with a cosine rate. Hours on a GPU.
task: ssl
method: iam
steps: 78200 # 200 epochs
batch_size: 128
ema: null
data: {source: cifar10, labels: null, image_size: 32, flip: true}
model: {name: wrn-16-8}
optimizer: {name: sgd, lr: 0.1, weight_decay: 5e-4, schedule: cosine}
iam: {beta: 1.0, rho: 0.1}
iam-s: {rho: 0.1}
