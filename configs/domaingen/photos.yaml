# Your own photos from several domains, on a frozen CLIP and DINOv2. Name their DOMAIN/CLASS/image folder or manifest in data.source.
base: domaingen/dinov2
model:
  name: open-clip:hf-hub:timm/vit_base_patch16_clip_224.openai
  second: vit_small_patch14_dinov2.lvd142m
