"""What the front ends share, free of any framework: a store, and the programs over it."""
