"""The torch functions behind the kernels that the passes declare. Importing the package registers them all."""

from trainexport.backends.fx.kernels import attention, checks, cuda, layouts, loss, lstm, products, writes

__all__ = ["attention", "checks", "cuda", "layouts", "loss", "lstm", "products", "writes"]
