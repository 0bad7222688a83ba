# The training config of the bundled mnist checkpoint.
data: mnist
validation: 0.08
samples: 200
classifier:
  epochs: 6
vae:
  epochs: 5
wandb:
  media: public  # applies only if W&B is enabled, and never uploads private images
