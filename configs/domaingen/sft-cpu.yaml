# SFT on PACS with 5 labels for each class and domain, on a frozen DINOv2.
base: domaingen/iam-cpu
method: sft
data: {labels: 35}
optimizer: {lr: 2.8e-4, weight_decay: 0.3}
sam: {rho: 0.4}
sft: {alpha: 50.0, lambda1: 0.16, lambda2: 0.75}
