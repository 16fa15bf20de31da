"""Several processes under torchrun. The plain model is divided among them from outside."""
