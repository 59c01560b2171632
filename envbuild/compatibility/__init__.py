"""Decide which stacks fit a GPU and driver. Uses no network, engine or clock."""
