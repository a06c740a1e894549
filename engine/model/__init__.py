"""Finding a model, reading its configuration and weights, and running its layers."""
