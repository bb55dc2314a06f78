"""What is explained: a class, a contrast, a region, a similarity or a part of an answer."""
