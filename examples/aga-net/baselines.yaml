AGA-Net:
# For segmentation. DynUNet is nnU-Net's network.
U-Net: {network: unet}
Attention U-Net: {network: attention-unet}
DynUNet: {network: dynunet}
# For malignancy.
ResNet-50: {network: resnet50}
DenseNet-121: {network: densenet121}
EfficientNet-B3: {network: efficientnet-b3}
