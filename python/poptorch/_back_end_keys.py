"""The keys that `Options._Popart.set` knows. Most only tuned Graphcore's compiler."""

import difflib
from typing import Any

from tremula.errors import Error

# A name that ends in Settings stands for all of its fields.
_KEYS = """
accumulateOuterFragmentSettings accumulationAndReplicationReductionType accumulationFactor
aliasZeroCopy autoRecomputation autodiffSettings automaticLossScalingSettings
batchSerializationSettings cachePath compilationProgressTotal compileEngine constantWeights
convolutionOptions customCodeletCompileFlags customCodelets decomposeGradSum defaultBufferingDepth
defaultPrefetchBufferingDepth delayVarUpdates disableGradAccumulationTensorStreams
disableOptimizerStateTensorStreams dotChecks dotOpNames enableDistributedReplicatedGraphs
enableEngineCaching enableExplicitIR enableExplicitMainLoops enableFloatingPointChecks
enableFullyConnectedPass enableGradientAccumulation enableInplaceAmbiguityChecking
enableLoadAndOffloadRNGState enableMergeExchange enableNonStableSoftmax enableOutlining
enableOutliningCopyCostPruning enablePipelining enablePrefetchDatastreams enableReplicatedGraphs
enableSerializedMatmuls enableStableNorm enableStochasticRounding enableSupportedDataTypeCasting
engineOptions ensureFp32LossScaleTensor executionPhaseSettings explicitRecomputation
exportPoplarComputationGraph exportPoplarVertexGraph finalDotOp firstDotOp gclOptions
globalReplicaOffset globalReplicationFactor groupHostSync groupNormStridedChannelGrouping
hardwareInstrumentations instrumentWithHardwareCycleCounter kahnTieBreaker logDir
looseThresholdAtPeak lstmOptions matmulOptions meanAccumulationAndReplicationReductionStrategy
mergeVarUpdate mergeVarUpdateMemThreshold numIOTiles opxAliasChecking opxModifyChecking
outlineSequenceBreakCost outlineThreshold partialsTypeMatMuls patterns patterns_level
rearrangeAnchorsOnHost rearrangeStreamsOnHost replicatedCollectivesSettings reportOptions
saveInitializersToFile scheduleNonWeightUpdateGradientConsumersEarly separateCallOpPdfs
serializedPoprithmsShiftGraphsDir strictOpVersions subgraphCopyingStrategy swapLimitScheduler
syntheticDataMode timeLimitScheduler transitiveClosureOptimizationThreshold updatableNamedBuffers
useHostCopyOps virtualGraphMode
""".split()  # noqa: SIM905


def check_back_end_options(options: dict[str, Any]) -> None:
    for key, value in options.items():
        if key.partition(".")[0] not in _KEYS:
            nearest = "".join(
                f" Did you mean '{n}'?" for n in difflib.get_close_matches(key, _KEYS, 1)
            )
            raise Error(f"There is no back-end option '{key}'.{nearest}")
        if not isinstance(value, int | float | str | list | tuple | set | dict | None):
            raise Error(
                f"The back-end option '{key}' cannot be a {type(value).__name__}. Use a number, a "
                "string or a container."
            )
