"""A store that keeps its own copy of a module's tensors: copying, coherence and exports."""
