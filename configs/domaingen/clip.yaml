# PACS on a frozen CLIP ViT-B/16. The head starts from the classes' names, and trains on the source domains.
task: domaingen
steps: 300
compile: false
log_every: 20
evaluate_every: 50
data: {source: pacs}
model:
  name: open-clip:hf-hub:timm/vit_base_patch16_clip_224.openai
  frozen: true
  fit_head: text
  templates: ["a photo of a {}"]
optimizer: {name: adamw, lr: 3e-3, schedule: cosine}
