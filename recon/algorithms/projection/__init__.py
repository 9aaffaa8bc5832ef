"""Forward projectors, each paired with its exact transpose."""
