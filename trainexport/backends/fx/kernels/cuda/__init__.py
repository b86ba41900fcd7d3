"""The kernels that only a GPU's graphs call."""

from trainexport.backends.fx.kernels.cuda import attention, cudnn, jitted, lists, loss, transfers

__all__ = ["attention", "cudnn", "jitted", "lists", "loss", "transfers"]
