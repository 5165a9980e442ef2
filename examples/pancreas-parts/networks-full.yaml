U-Net: {network: unet}
Attention U-Net: {network: attention-unet}
Swin UNETR: {network: {name: swin-unetr, feature_size: 48}}
