"""An IPU's step: micro-batches, marked losses, casts, anchors and replicas."""
