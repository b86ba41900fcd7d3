"""The one check: does a step train as its reference does?

The reference is eager PyTorch for the stored graphs, and the stored graphs for every other backend. Each is a
``Side``. ``trials`` chooses the states and batches, ``comparison`` runs both sides on them, and ``differences`` judges
the results by the ``tolerances``. Values are NumPy arrays, so that only the sides that run on torch need it.
"""
