"""What a model's patches are."""
