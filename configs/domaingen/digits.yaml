# The built-in digits at six rotations, 0 to 75 degrees. Seconds on a CPU.
task: domaingen
method: sft
steps: 200
batch_size: 8
log_every: 20
evaluate_every: 100
checkpoint_every: 100
data: {source: rotated-digits, image_size: 16, flip: false, unlabeled_ratio: 2}
model: {name: cnn-8}
optimizer: {lr: 1e-2, schedule: cosine}
mmd: {weight: 0.1} # at 1, so small a network makes all its features alike
