AGA-Net:
another seed: {seed: 1}        # shows the run-to-run variation
CBAM for GCAM: {network.attention: cbam}
without geometry: {network.geometry: false}
fixed radius: {network.adaptive_radius: false}
without dropout samples: {network.samples: 1}
without ensemble: {network.ensemble: 1}
one scale: {network.multi_scale: false}
without variance loss: {loss.heteroscedastic: false}
fixed loss weights: {strategy: fedavg}
