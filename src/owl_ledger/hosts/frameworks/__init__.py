"""Python agent frameworks. Each module imports its own framework, and nothing imports the modules."""
