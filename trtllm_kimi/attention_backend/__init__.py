"""Attention metadata, the paged latent cache, the MLA module and its attention libraries."""
