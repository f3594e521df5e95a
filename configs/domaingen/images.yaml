# Your own images from several domains. Name their DOMAIN/CLASS/image folder or manifest in data.source.
base: domaingen/pacs-cpu
method: swad # it beat erm, sam and sft in short runs on a compressed copy of PACS
steps: 300
batch_size: 16
evaluate_every: 100
checkpoint_every: 50
data: {source: null, resize: auto, flip: auto, strong_labeled: false, cutout: true} # strong views hide classes that differ in color
model: {name: resnet18.a1_in1k, freeze_batchnorm: true}
optimizer: {lr: 1e-3}
