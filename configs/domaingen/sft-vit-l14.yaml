# The SFT paper's table of prompt tuning on CLIP's ViT-L/14. For a GPU. PACS, unless data.source names another.
base: domaingen/sft-vit-b16
model:
  name: open-clip:hf-hub:timm/vit_large_patch14_clip_224.openai
