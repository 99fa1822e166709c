"""The always-on phases of a torch step. `torch/inventory.py` says where each wrapper goes."""
