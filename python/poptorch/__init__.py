"""Graphcore's PopTorch API, on Tremula's engine."""

from poptorch import enums, ops, optim, options, poptorch_core
from poptorch._blocks import IPU, BeginBlock, Block, BlockFunction, removeBlocks
from poptorch._data import AsynchronousDataAccessor, DataLoader
from poptorch._executor import PoplarExecutor, inferenceModel, trainingModel
from poptorch._logging import logger, setLogLevel
from poptorch._system import (
    ICustomArgParser,
    ipuHardwareIsAvailable,
    ipuHardwareVersion,
    isRunningOnIpu,
    registerCustomArgParser,
)
from poptorch.enums import (
    AnchorMode,
    AutoStage,
    ConnectionType,
    DataLoaderMode,
    HalfFloatCastingBehavior,
    MatMulSerializationMode,
    MeanReductionStrategy,
    OutputMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
)
from poptorch.ops import NameScope, identity_loss, nop, serializedMatMul, set_available_memory
from poptorch.options import (
    Options,
    PipelinedExecution,
    ShardedExecution,
    Stage,
    TensorLocationSettings,
)
from poptorch.poptorch_core import Error, RecoverableError, UnrecoverableError

__version__ = "3.4.0"  # of the API; Tremula's own is tremula.__version__

__all__ = [
    "IPU",
    "AnchorMode",
    "AsynchronousDataAccessor",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "HalfFloatCastingBehavior",
    "ICustomArgParser",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "NameScope",
    "Options",
    "OutputMode",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorLocationSettings",
    "UnrecoverableError",
    "enums",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "isRunningOnIpu",
    "logger",
    "nop",
    "ops",
    "optim",
    "options",
    "poptorch_core",
    "registerCustomArgParser",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "trainingModel",
]
