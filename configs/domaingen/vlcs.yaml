# VLCS by the published protocol, for a GPU. Name DomainBed's VLCS folder in data.source.
base: domaingen/pacs
data: {source: VLCS}
