# The SFT paper's table of prompt tuning on CLIP's ViT-B/16. For a GPU. PACS, unless data.source names another.
base: domaingen/sft-resnet50
model: {name: vit_base_patch16_clip_quickgelu_224.openai, prompts: 10}
