"""A whole study: training, the model folder, and predicting with it."""
