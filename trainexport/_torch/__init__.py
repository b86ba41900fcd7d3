"""Every private torch name, and every patch that holds for the whole process."""
