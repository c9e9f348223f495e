"""Joins the results of a compiled forward pass to autograd."""
