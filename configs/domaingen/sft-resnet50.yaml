# The SFT paper's ResNet-50 table, with the ρ and λ of its ablation. For a GPU. PACS, unless data.source names another.
base: domaingen/pacs
sam: {rho: 0.3}
sft: {lambda1: 0.5, lambda2: 0.7}
