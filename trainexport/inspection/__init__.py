"""Looking inside an artifact."""
