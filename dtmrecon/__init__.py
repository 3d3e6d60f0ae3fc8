"""Clean meshes from point clouds full of outliers, by the distance to a measure."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("estimators")  # it needs an extra, which `import *` must not
