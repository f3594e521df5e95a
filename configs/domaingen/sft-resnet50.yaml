# The SFT paper's ResNet-50 table, whose ρ and λ it searches. For a GPU. PACS, unless data.source names another.
base: domaingen/pacs
