# IAM on PACS with 2 labels for each class and domain, on a frozen DINOv2. Seconds on a CPU, once the images are embedded.
base: domaingen/dinov2
method: iam
steps: 300
batch_size: 14
evaluate_every: null # the validation labels outnumber the training ones, so they select nothing
data: {source: pacs, labels: 14, val: 0.2, unlabeled_ratio: 8}
model: {fit_head: probe}
optimizer: {lr: 1.6e-3, weight_decay: 0.49}
iam: {rho: 0.024, beta: 9.6}
