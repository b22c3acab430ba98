"""Provider rules: one TOML file for each provider, and the code that compiles and applies them."""
