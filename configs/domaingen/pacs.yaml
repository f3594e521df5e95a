# PACS by DomainBed's published protocol, with SFT's step as its paper prints it. For a GPU.
task: domaingen
method: sft
steps: 5001
batch_size: 32
log_every: 50
evaluate_every: 300
checkpoint_every: 300
data: {source: pacs, image_size: 224, resize: squash, flip: true}
model: {name: resnet50.tv_in1k, pretrained: true, freeze_batchnorm: true}
optimizer: {name: adam, lr: 5e-5}
sft: {targets: refiner, train_on: one}
swad: {every: 100}
