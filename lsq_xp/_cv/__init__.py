"""Cross-validated ridge: the errors of every alpha from one decomposition."""
