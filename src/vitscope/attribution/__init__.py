"""Attribution methods: (model, pixels, targets) -> relevance."""
