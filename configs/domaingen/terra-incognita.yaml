# TerraIncognita by the published protocol, for a GPU. Name DomainBed's terra_incognita folder in data.source.
base: domaingen/pacs
data: {source: terra_incognita}
