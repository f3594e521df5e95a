# Your own images, few of them labeled. Name them in data.source, and the rest in data.unlabeled.
task: ssl
method: fixmatch+iam
steps: 300
batch_size: 16
ema: 0.98
log_every: 20
evaluate_every: 100
checkpoint_every: 50
data: {image_size: 160, unlabeled_ratio: 3, test: 0.2}
model: {name: resnet18.a1_in1k, pretrained: true, freeze_batchnorm: true, fit_head: probe, freeze_share: 0.5}
optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.01, schedule: cosine, warmup: 20}
fixmatch: {threshold: 0.7} # a run this short seldom gets as confident as 0.95
iam: {beta: 1.0, rho: 0.01, carry: true, subsample: 8} # a pretrained ResNet feels a small radius, and these forms cost little
