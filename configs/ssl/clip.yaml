# CIFAR-10 on a frozen CLIP ViT-B/16, zero-shot. The head is made from the classes' names.
task: ssl
steps: 0 # with some steps, any method trains the head further
batch_size: 32
ema: null
compile: false
log_every: 20
evaluate_every: 100
data: {source: cifar10, image_size: 224}
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.0, schedule: cosine}
model:
  name: open-clip:hf-hub:timm/vit_base_patch16_clip_224.openai
  frozen: true
  fit_head: text
  templates: # those that CLIP's authors give for CIFAR
    - "a photo of a {}."
    - "a blurry photo of a {}."
    - "a black and white photo of a {}."
    - "a low contrast photo of a {}."
    - "a high contrast photo of a {}."
    - "a bad photo of a {}."
    - "a good photo of a {}."
    - "a photo of a small {}."
    - "a photo of a big {}."
    - "a photo of the {}."
    - "a blurry photo of the {}."
    - "a black and white photo of the {}."
    - "a low contrast photo of the {}."
    - "a high contrast photo of the {}."
    - "a bad photo of the {}."
    - "a good photo of the {}."
    - "a photo of the small {}."
    - "a photo of the big {}."
