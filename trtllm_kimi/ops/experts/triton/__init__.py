"""The portable kernels. Importing one imports Triton."""
