"""Every private torch name, and every patch that holds for the whole process.

tests/_torch/test_boundary.py keeps them out of the rest of the package. A name that a torch release lacks must fail in
a file of this folder, because that is how ``versions`` knows to answer with the supported releases.
"""
