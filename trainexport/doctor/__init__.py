"""``trainexport doctor``: does training work on this machine, and how fast?

``plan`` lists the jobs, ``examination`` puts them in order, and ``processes`` gives each a child process, in which
``worker`` runs its checks. Only the children import torch, so no failure of a device can cost the ``report``.
"""
