"""The package's version, where modules can read it without importing the public interface."""

__version__ = "0.2.0"
