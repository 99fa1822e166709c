"""The insides of the PyTorch front end."""
