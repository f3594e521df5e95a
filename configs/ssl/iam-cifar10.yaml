# CIFAR-10 with few labels, as the IAM authors' FixMatch script trains it. Hours on an H100.
base: ssl/cifar10
data: {strong: torchvision}
model: {name: wrn-34-2-relu} # what their code builds when it is asked for WRN-28-2
optimizer: {nesterov: false, weight_decay: 1e-3, decay_on: all, schedule: cosine}
fixmatch: {passes: separate, mean_over: accepted}
iam: {beta: 1.0, rho: 0.05, subsample: 1, halve_rho_at: 0.44}
