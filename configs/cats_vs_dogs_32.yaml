# Cats and dogs at 32 x 32, with a denoiser pretrained on CIFAR-10. Requires diffusers.
data: cats-vs-dogs
out: checkpoints/cats-vs-dogs-32
size: 32
validation: 0.05
samples: 200
classifier:
  architecture: timm/efficientnet_b0.ra_in1k  # differs from the ResNet-18 that c2st_accuracy uses
  upsample: 96
oracle:
  architecture: timm/resnet50.a1_in1k
  upsample: 96
denoiser:
  pretrained: google/ddpm-cifar10-32
wandb:
  media: public  # applies only if W&B is enabled, and never uploads private images
