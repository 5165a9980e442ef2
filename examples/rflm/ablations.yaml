RFLM:
without CBAM: {network: resnet18, network.cbam: false}
without GAN: {strategy.gan: false}
without both: {network: resnet18, network.cbam: false, strategy.gan: false}
without graph: {strategy.gan: false, strategy.graph: none}
alone: {strategy: local}
