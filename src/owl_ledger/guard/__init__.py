"""Pure functions from policy and history to a decision. No I/O."""
