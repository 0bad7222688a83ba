# The training config of the bundled fashion-mnist checkpoint.
data: fashion-mnist
validation: 0.08
samples: 200
vae:
  epochs: 5
wandb:
  media: public  # applies only if W&B is enabled, and never uploads private images
