"""The CycleGAN objective, its generators and its unpaired dataset."""
