"""See why a Vision Transformer decided what it did, and repair it."""

import lazy_loader

__version__ = "1.0.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so `import vitscope` imports no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
