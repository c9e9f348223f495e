"""Joins the tensors that outlive a compiled forward pass to autograd.

While a call is recorded, `gradients` cuts autograd's graph into `stretches` at those tensors, and
`trial` records each one's backward pass. The result is a `graph`, which is plain data. After each
compiled call, `join` makes one node for each stretch. That node runs a `backward` program, or has
PyTorch's own nodes `rebuilt` for a pass that no program serves. `saving` says what it keeps for
those, at the sizes of its own call.
"""
