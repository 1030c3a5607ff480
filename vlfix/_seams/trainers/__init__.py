"""The seams in a trainer. `adapters` says where each trainer keeps them."""
