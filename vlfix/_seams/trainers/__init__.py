"""The seams in a trainer. `specs` says where each trainer keeps them."""
