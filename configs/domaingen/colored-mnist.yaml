# ColoredMNIST by DomainBed's published protocol. An hour or more a run on a CPU. data.source names MNIST.
base: domaingen/rotated-mnist
data: {make: ColoredMNIST}
