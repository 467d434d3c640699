"""KDA and MLA attention for Kimi K3."""
