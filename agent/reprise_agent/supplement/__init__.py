"""State that CRIU drops without a word. It is saved beside the image, or refused by name."""
