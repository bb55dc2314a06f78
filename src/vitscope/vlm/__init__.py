"""Vision-language models. A `Dialogue` fixes the text, and what is left is a `Model` from pixels to logits."""
