# App. I's setting. The VAE is trained by cats_vs_dogs_vae.yaml.
data: cats-vs-dogs
out: checkpoints/cats-vs-dogs
size: 64
validation: 0.05
samples: 200
classifier:
  architecture: timm/convnext_tiny.fb_in22k_ft_in1k
  per_class: 1000  # the head is as accurate with 1,000 as with all 4,700
oracle:
  architecture: timm/resnet50.a1_in1k
  per_class: 1000
prior:
  rank: 512  # add --prior.per-channel for the paper's covariance, which fits channels separately
wandb:
  media: public  # applies only if W&B is enabled, and never uploads private images
