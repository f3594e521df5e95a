# The SFT paper's prompt tuning of CLIP's ViT-B/16, at its ablation's ρ and λ. For a GPU. PACS, unless data.source names another.
base: domaingen/pacs
data: {resize: auto}
model:
  name: open-clip:hf-hub:timm/vit_base_patch16_clip_224.openai
  fit_head: text
  prompts: 10
sam: {rho: 0.3}
sft: {lambda1: 0.5, lambda2: 0.7}
