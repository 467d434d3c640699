"""What all ops share: their declaration, the choice of kernel, checks, and the kernel cache."""
