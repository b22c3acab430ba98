"""The Merkle tree and its signatures. No I/O."""
