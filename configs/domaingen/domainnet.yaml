# DomainNet by the published protocol, for a GPU.
base: domaingen/pacs
evaluate_every: 1000
data: {source: domainnet}
