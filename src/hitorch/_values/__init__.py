"""What functions take and return: nests of tensors and of values with a user-defined type."""
