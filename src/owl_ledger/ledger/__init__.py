"""Both sides of a tool call, and the owner's actions: one transaction each."""
