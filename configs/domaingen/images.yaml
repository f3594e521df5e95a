# Your own images from several domains. Name their DOMAIN/CLASS/image folder or manifest in data.source.
base: domaingen/pacs-cpu
data: {source: null, image_size: 160}
