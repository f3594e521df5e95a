# Your own photos, from class names and any number of labels, on a frozen SigLIP 2. Name them in data.source.
base: ssl/dinov2
model:
  name: open-clip:hf-hub:timm/ViT-B-16-SigLIP2
  patches: true
