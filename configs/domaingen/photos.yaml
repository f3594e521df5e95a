# Your own photos from several domains, on a frozen SigLIP 2. Name their DOMAIN/CLASS/image folder or manifest in data.source.
base: domaingen/dinov2
model:
  name: open-clip:hf-hub:timm/ViT-B-16-SigLIP2
  patches: true
