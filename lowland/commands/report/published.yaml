# Test accuracies in %, as others published them. Each row has an entry for each of its source's columns.
# A list holds the accuracy of each held-out domain, in DomainBed's order, and then their mean.
- source: DomainBed, ResNet-50 # Gulrajani and Lopez-Paz, arXiv 2007.01434, and its later results; source validation
  columns: &domainbed [{dataset: VLCS}, {dataset: PACS}, {dataset: OfficeHome}, {dataset: TerraIncognita}, {dataset: DomainNet}]
  rows:
    ERM: [[97.7, 64.3, 73.4, 74.6, 77.5], [84.7, 80.8, 97.2, 79.3, 85.5], [61.3, 52.4, 75.8, 76.6, 66.5], [49.8, 42.1, 56.9, 35.7, 46.1], [58.1, 18.8, 46.7, 12.2, 59.6, 49.8, 40.9]]
    IRM: [[98.6, 64.9, 73.4, 77.3, 78.5], [84.8, 76.4, 96.7, 76.1, 83.5], [58.9, 52.2, 72.1, 74.0, 64.3], [54.6, 39.8, 56.2, 39.6, 47.6], [48.5, 15.0, 38.3, 10.9, 48.2, 42.3, 33.9]]
    GroupDRO: [[97.3, 63.4, 69.5, 76.7, 76.7], [83.5, 79.1, 96.7, 78.3, 84.4], [60.4, 52.7, 75.0, 76.0, 66.0], [41.2, 38.6, 56.7, 36.4, 43.2], [47.2, 17.5, 33.8, 9.3, 51.6, 40.1, 33.3]]
    Mixup: [[98.3, 64.8, 72.1, 74.3, 77.4], [86.1, 78.9, 97.6, 75.8, 84.6], [62.4, 54.8, 76.9, 78.3, 68.1], [59.6, 42.2, 55.9, 33.9, 47.9], [55.7, 18.5, 44.3, 12.5, 55.8, 48.2, 39.2]]
    CORAL: [[98.3, 66.1, 73.4, 77.5, 78.8], [88.3, 80.0, 97.5, 78.8, 86.2], [65.3, 54.4, 76.5, 78.4, 68.7], [51.6, 42.2, 57.0, 39.8, 47.6], [59.2, 19.7, 46.6, 13.4, 59.8, 50.1, 41.5]]
    MMD: [[97.7, 64.0, 72.8, 75.3, 77.5], [86.1, 79.4, 96.6, 76.5, 84.6], [60.4, 53.3, 74.3, 77.4, 66.3], [41.9, 34.8, 57.0, 35.2, 42.2], [32.1, 11.0, 26.8, 8.7, 32.7, 28.9, 23.4]]
    DANN: [[99.0, 65.1, 73.1, 77.2, 78.6], [86.4, 77.4, 97.3, 73.5, 83.6], [59.9, 53.0, 73.6, 76.9, 65.9], [51.1, 40.6, 57.4, 37.7, 46.7], [53.1, 18.3, 44.2, 11.8, 55.5, 46.8, 38.3]]
    CDANN: [[97.1, 65.1, 70.7, 77.1, 77.5], [84.6, 75.5, 96.8, 73.5, 82.6], [61.5, 50.4, 74.4, 76.6, 65.8], [47.0, 41.3, 54.9, 39.8, 45.8], [54.6, 17.3, 43.7, 12.1, 56.2, 45.9, 38.3]]
    VREx: [[98.4, 64.4, 74.1, 76.2, 78.3], [86.0, 79.1, 96.9, 77.7, 84.9], [60.7, 53.0, 75.3, 76.6, 66.4], [48.2, 41.7, 56.8, 38.7, 46.4], [47.3, 16.0, 35.8, 10.9, 49.6, 42.0, 33.6]]
    RSC: [[97.9, 62.5, 72.3, 75.6, 77.1], [85.4, 79.7, 97.6, 78.2, 85.2], [60.7, 51.4, 74.8, 75.1, 65.5], [50.2, 39.2, 56.3, 40.8, 46.6], [55.0, 18.3, 44.4, 12.2, 55.7, 47.8, 38.9]]
- source: DomainBed # the same results, on its small network
  columns: [{dataset: ColoredMNIST}, {dataset: RotatedMNIST}]
  rows:
    ERM: [[71.7, 72.9, 10.0, 51.5], [95.9, 98.9, 98.8, 98.9, 98.9, 96.4, 98.0]]
    IRM: [[72.5, 73.3, 10.2, 52.0], [95.5, 98.8, 98.7, 98.6, 98.7, 95.9, 97.7]]
    GroupDRO: [[73.1, 73.2, 10.0, 52.1], [95.6, 98.9, 98.9, 99.0, 98.9, 96.5, 98.0]]
    Mixup: [[72.7, 73.4, 10.1, 52.1], [95.8, 98.9, 98.9, 98.9, 98.8, 96.5, 98.0]]
    CORAL: [[71.6, 73.1, 9.9, 51.5], [95.8, 98.8, 98.9, 99.0, 98.9, 96.4, 98.0]]
    MMD: [[71.4, 73.1, 9.9, 51.5], [95.6, 98.9, 99.0, 99.0, 98.9, 96.0, 97.9]]
    DANN: [[71.4, 73.1, 10.0, 51.5], [95.0, 98.9, 99.0, 99.0, 98.9, 96.3, 97.8]]
    CDANN: [[72.0, 73.0, 10.2, 51.7], [95.7, 98.8, 98.9, 98.9, 98.9, 96.1, 97.9]]
    VREx: [[72.4, 72.9, 10.2, 51.8], [95.9, 99.0, 98.9, 98.9, 98.7, 96.2, 97.9]]
    RSC: [[71.9, 73.1, 10.0, 51.7], [94.8, 98.7, 98.8, 98.8, 98.9, 95.9, 97.6]]
- source: Cha et al. 2021, ResNet-50 # arXiv 2102.08604
  columns: *domainbed
  rows:
    SAM: [79.4, 85.8, 69.6, 43.3, 44.3]
    SWAD: [79.1, 88.1, 70.6, 50.0, 46.5]
- source: Rame et al. 2022, ResNet-50 # arXiv 2109.02934
  columns: *domainbed
  rows:
    Fishr: [77.8, 85.5, 67.8, 47.4, 41.7]
# The next eight were read in the tables of later papers.
- source: Kim et al. 2021, ResNet-50
  columns: *domainbed
  rows:
    SelfReg: [77.8, 85.6, 67.9, 47.0, 42.8]
- source: Cha et al. 2022, ResNet-50
  columns: *domainbed
  rows:
    MIRO: [79.0, 85.4, 70.5, 50.4, 44.3]
    MIRO+SWAD: [79.6, 88.4, 72.4, 52.9, 47.0]
- source: Rame et al. 2022, ResNet-50
  columns: *domainbed
  rows:
    DiWA: [78.6, 89.0, 72.8, 51.9, 47.7]
- source: Wang et al. 2023, ResNet-50
  columns: *domainbed
  rows:
    SAGM: [80.0, 86.6, 70.1, 48.8, 45.0]
- source: Zhang et al. 2023, ResNet-50
  columns: *domainbed
  rows:
    GAM: [78.5, 86.1, 68.2, 45.2, 43.8]
    FAD: [78.9, 88.2, 69.2, 45.7, 44.4]
- source: Teterwak et al. 2025, AugMix ResNet-50
  columns: *domainbed
  rows:
    ERM++: [78.0, 89.8, 74.7, 51.2, 50.8]
- source: Li et al. 2025, ResNet-50 # arXiv 2412.13573
  columns: *domainbed
  rows:
    SFT: [79.8, 88.3, 70.9, 50.7, 46.0]
- source: Li et al. 2025, CLIP ViT-B/16 with prompts # its Table 2
  columns: [{dataset: PACS}]
  rows:
    ERM: [96.6]
    SAM: [96.1]
    SFT: [96.8]
- source: Cho et al. 2023, CLIP ViT-B/16 # arXiv 2307.15199
  columns: [{dataset: PACS}]
  rows:
    Zero-shot: [[97.2, 99.1, 99.9, 88.2, 96.1]]
    PromptStyler: [97.2]
- source: open_clip, OpenAI's CLIP ViT-B/16 # CLIP's own paper has 91.6 and 68.7, which no open evaluation reaches
  columns: [{dataset: cifar10}, {dataset: cifar100}]
  rows:
    Zero-shot: [90.8, 66.9]
- source: Oquab et al. 2023, DINOv2-S # arXiv 2304.07193, Table 8
  columns: [{dataset: cifar10}]
  rows:
    Linear probe: [97.7]
- source: USB, WRN-28-2, best test step # Wang et al., arXiv 2208.07204; its results/classic_cv.csv prints errors
  columns: [{dataset: cifar10, data.labels: 40}, {dataset: cifar10, data.labels: 250}, {dataset: cifar10, data.labels: 4000}]
  rows:
    All labels: [95.40, 95.45, 95.42]
    Labels alone: [22.42, 44.04, 84.49]
    Pseudo-Label: [23.71, 51.72, 85.10]
    Mean Teacher: [23.07, 43.94, 84.53]
    Pi-Model: [24.44, 52.31, 87.20]
    VAT: [23.58, 57.42, 89.03]
    MixMatch: [29.33, 62.72, 92.62]
    ReMixMatch: [85.50, 90.79, 95.12]
    AdaMatch: [94.95, 94.99, 95.71]
    UDA: [91.99, 94.88, 95.68]
    FixMatch: [91.67, 95.03, 95.71]
    FlexMatch: [94.79, 95.00, 95.72]
    Dash: [84.99, 94.87, 95.65]
    CRMatch: [89.87, 95.33, 96.19]
    CoMatch: [94.56, 94.67, 95.71]
    SimMatch: [94.82, 95.01, 95.49]
    FreeMatch: [95.03, 95.15, 95.86]
    SoftMatch: [94.94, 95.16, 95.73]
- source: USB, pretrained ViT-S, best test step
  columns: [{dataset: cifar100, data.labels: 200}, {dataset: cifar100, data.labels: 400}]
  rows:
    Labels alone: [64.12, 73.24]
    Pseudo-Label: [66.01, 74.68]
    VAT: [68.51, 78.66]
    MixMatch: [61.78, 73.28]
    UDA: [71.20, 81.00]
    FixMatch: [70.40, 80.44]
    SimMatch: [76.22, 82.94]
    AdaMatch: [77.68, 83.34]
    FreeMatch: [78.60, 84.35]
- source: Kim, Kim and Lee, WRN # arXiv 2605.31324, which prints errors
  columns:
    - {dataset: cifar10, data.labels: 250}
    - {dataset: cifar10, data.labels: 4000}
    - {dataset: cifar100, data.labels: 2500}
    - {dataset: cifar100, data.labels: 10000}
    - {dataset: cifar100}
  rows:
    Labels alone: [36.18, 77.55, 31.09, 54.06, 80.83]
    SAM: [null, null, null, null, 82.37]
    ASAM: [null, null, null, null, 82.85]
    IAM-S: [null, null, null, null, 83.18]
    IAM: [38.23, 84.93, 33.02, 59.98, 82.84]
    FixMatch: [93.74, 95.90, 67.16, 77.07, null]
    FixMatch+IAM: [94.70, 96.12, 71.05, 78.01, null]
- source: Oh et al. 2022, WRN-28-2 # arXiv 2106.05682
  columns:
    - {dataset: cifar10, data.labels: 500, data.imbalance: 100, data.unlabeled_largest: 4000}
    - {dataset: cifar10, data.labels: 1500, data.imbalance: 100, data.unlabeled_largest: 3000}
    - {dataset: cifar10, data.labels: 1500, data.imbalance: 150, data.unlabeled_largest: 3000}
    - {dataset: cifar100, data.labels: 150, data.imbalance: 10, data.unlabeled_largest: 300}
    - {dataset: cifar10, data.labels: 500, data.imbalance: 100, data.unlabeled_largest: 4000, data.unlabeled_imbalance: 1}
    - {dataset: cifar10, data.labels: 1500, data.imbalance: 100, data.unlabeled_largest: 3000, data.unlabeled_imbalance: 1}
    - {dataset: cifar10, data.labels: 500, data.imbalance: 100, data.unlabeled_largest: 4000, data.unlabeled_imbalance: 0.01}
    - {dataset: cifar10, data.labels: 1500, data.imbalance: 100, data.unlabeled_largest: 3000, data.unlabeled_imbalance: 0.01}
  rows:
    FixMatch: [67.8, 77.5, 72.4, 56.5, 73.0, 81.5, 62.5, 71.8]
    FixMatch+LA: [75.3, 82.0, 78.0, 58.6, null, null, null, null]
