# OfficeHome by the published protocol, for a GPU.
base: domaingen/pacs
data: {source: office-home}
