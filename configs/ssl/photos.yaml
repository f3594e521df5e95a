# Your own photos, from class names and any number of labels, on a frozen CLIP and DINOv2. Name them in data.source.
base: ssl/dinov2
model:
  name: open-clip:hf-hub:timm/vit_base_patch16_clip_224.openai
  second: vit_small_patch14_dinov2.lvd142m
