"""The native backend: a library compiled by AOTInductor."""
