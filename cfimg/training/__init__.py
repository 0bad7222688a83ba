"""Lightning modules and the training run. Nothing else imports Lightning."""
