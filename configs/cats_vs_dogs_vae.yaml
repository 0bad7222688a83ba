# The classifier and oracle of cats_vs_dogs.yaml, which is run first, and a VAE.
data: cats-vs-dogs
keep: checkpoints/cats-vs-dogs
out: checkpoints/cats-vs-dogs-vae
size: 64
validation: 0.05
samples: 200
prior:
  rank: 512
vae:
  epochs: 15
wandb:
  media: public  # applies only if W&B is enabled, and never uploads private images
