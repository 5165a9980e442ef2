U-Net: {network: unet}
Attention U-Net: {network: {name: attention-unet, width: 8}}
Swin UNETR: {network: {name: swin-unetr, feature_size: 12, window_size: 4}}
