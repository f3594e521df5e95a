# IAM on CIFAR-10 with 40 labels, on a frozen DINOv2 at 112 pixels. Seconds on a CPU, once the images are embedded.
base: ssl/dinov2
method: iam
steps: 300
evaluate_every: null
data: {source: cifar10, labels: 40, image_size: 112, unlabeled_ratio: 8}
model: {fit_head: probe}
optimizer: {lr: 2.4e-3, weight_decay: 0.35}
iam: {rho: 0.01, beta: 5.7}
