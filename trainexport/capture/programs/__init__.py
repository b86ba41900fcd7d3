"""Programs from ``torch.export`` as sources: reading them, running them, and finding what they have lost."""
