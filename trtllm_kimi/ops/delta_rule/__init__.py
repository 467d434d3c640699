"""KDA and GDN: the recurrence, and the convolution and the norm around it."""
