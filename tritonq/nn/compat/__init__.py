"""Modules that stand in for those of torch.ao, Brevitas and MegEngine."""
