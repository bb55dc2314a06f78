"""How features combine into an answer (Kim et al., arXiv 2509.17401), and how to take one out of it."""
