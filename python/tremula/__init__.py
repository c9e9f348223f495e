"""Compiles whole training steps: PyTorch's, and those written for Graphcore IPUs."""

from tremula.compiling import autocompile, compile
from tremula.custom_ops import register_custom_op
from tremula.errors import Error
from tremula.exports import export, load
from tremula.inspection import Inspection, explain, inspect
from tremula.profiles import KernelTime, Profile, profile
from tremula.scaling import Scaling, predict_scaling

__version__ = "0.1.0"

__all__ = [
    "Error",
    "Inspection",
    "KernelTime",
    "Profile",
    "Scaling",
    "autocompile",
    "compile",
    "explain",
    "export",
    "inspect",
    "load",
    "predict_scaling",
    "profile",
    "register_custom_op",
]
