"""Assets, chains and providers."""
