"""The configuration functions of SDK 2.3 and before, and seeds.

A setter changes the options in place and returns them. It resets the arguments that it is not
given, but adds to dictionaries.
"""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tremula.errors import located
from tremula.tensorflow import system

from .config import (  # noqa: F401
    DeviceConnectionType,
    ExecutionProfileType,
    IPUConfig,
    SelectionOrder,
    _counts,
    configure_ipu_system,
    get_ipu_config,
    running_on_ipu_model,
)


class IpuOptions(IPUConfig):
    @property
    def device_connection_type(self) -> int:
        return int(self.device_connection.type.value)

    @property
    def ipu_version(self) -> int:
        return int(self.device_connection.version.removeprefix("ipu") or 0)


def _set(opts: IpuOptions, group: Any, **values: Any) -> IpuOptions:
    """Flags were anything with a truth value."""
    for name, value in values.items():
        is_flag = isinstance(getattr(group, name), bool) or name in ("esr", "merge_remote_buffers")
        setattr(group, name, bool(value) if is_flag else value)
    return opts


def _add(opts: IpuOptions, options: dict[str, str], more: dict[str, str] | None) -> IpuOptions:
    if not isinstance(more or {}, dict):
        raise TypeError(located(f"The options must be a dictionary, not {more!r}."))
    options.update(more or {})
    return opts


def create_ipu_config(
    profiling: bool = False,
    enable_ipu_events: bool = False,
    use_poplar_text_report: bool = False,
    use_poplar_cbor_report: bool = False,
    profile_execution: Any = None,
    enable_poplar_serialized_graph: bool = False,
    report_every_nth_execution: int = 0,
    max_report_size: int = 0x10000000,
    report_directory: str = "",
    scheduler_selection: str = "",
    always_rearrange_copies_on_the_host: bool = False,
    merge_infeed_io_copies: bool = False,
    disable_graph_convolution_caching: bool = False,
    disable_graph_outlining: bool = False,
    retain_control_dependencies: bool = False,
    max_cross_replica_sum_buffer_size: int = 0,
    max_inter_ipu_copies_buffer_size: int = 0,
    max_scheduler_lookahead_depth: int = 5,
    max_scheduler_search_space_size: int = 64,
    prefetch_data_streams: bool = True,
    selection_order: Any = None,
    enable_experimental_remote_buffer_embedding: bool = False,
) -> IpuOptions:
    if profiling and enable_ipu_events:
        raise ValueError(located("Give `profiling` or `enable_ipu_events`, but not both."))
    if profile_execution not in (None, False, ExecutionProfileType.NO_PROFILE) and not profiling:
        raise ValueError(located("`profile_execution` needs profiling=True."))
    opts = IpuOptions()
    _set(opts, opts, selection_order=selection_order or SelectionOrder.AUTO)
    _set(opts, opts._profiling, profiling=profiling, report_directory=report_directory)
    _set(
        opts,
        opts.experimental,
        always_rearrange_copies_on_the_host=always_rearrange_copies_on_the_host,
    )
    return _set(
        opts,
        opts.optimizations,
        merge_infeed_io_copies=merge_infeed_io_copies,
        enable_graph_outlining=not disable_graph_outlining,
        maximum_cross_replica_sum_buffer_size=max_cross_replica_sum_buffer_size,
        maximum_inter_ipu_copies_buffer_size=max_inter_ipu_copies_buffer_size,
        prefetch_data_streams=prefetch_data_streams,
    )


def _select(opts: IpuOptions, name: str, given: Any) -> IpuOptions:
    if opts.auto_select_ipus or opts.select_ipus:
        raise ValueError(located("These options have their IPUs already. Select them only once."))
    _set(opts, opts, **{name: _counts(given, name)})
    opts._ipus()
    return opts


def auto_select_ipus(opts: IpuOptions, num_ipus: int | list[int]) -> IpuOptions:
    return _select(opts, "auto_select_ipus", num_ipus)


def select_ipus(opts: IpuOptions, indices: list[int]) -> IpuOptions:
    return _select(opts, "select_ipus", indices)


def set_floating_point_behaviour_options(
    opts: IpuOptions,
    inv: bool = True,
    div0: bool = True,
    oflo: bool = True,
    esr: bool = True,
    nanoo: bool = True,
) -> IpuOptions:
    flags = opts.floating_point_behaviour
    return _set(opts, flags, inv=inv, div0=div0, oflo=oflo, esr=esr, nanoo=nanoo)


def set_recomputation_options(
    opts: IpuOptions, allow_recompute: bool = True, allow_stateful_recompute: Any = None
) -> IpuOptions:
    return _set(opts, opts, allow_recompute=allow_recompute)


def set_ipu_connection_type(
    opts: IpuOptions,
    connection_type: Any = None,
    ipu_version: int | str | None = None,
    enable_remote_buffers: bool = False,
) -> IpuOptions:
    kind = connection_type or DeviceConnectionType.ALWAYS
    if kind in (DeviceConnectionType.NEVER, DeviceConnectionType.PRE_COMPILE) and not ipu_version:
        raise ValueError(located(f"{kind} needs an `ipu_version`: 1 or 2."))
    version = f"ipu{str(ipu_version).removeprefix('ipu')}" if ipu_version else ""
    connection = opts.device_connection
    return _set(
        opts, connection, type=kind, version=version, enable_remote_buffers=enable_remote_buffers
    )


def set_experimental_multi_replica_distribution_options(
    opts: IpuOptions, process_count: int, process_index: int
) -> IpuOptions:
    job = opts.experimental.multi_replica_distribution
    return _set(opts, job, process_count=process_count, process_index=process_index)


# The rest of the setters only tune Graphcore's hardware.


def set_optimization_options(
    opts: IpuOptions,
    combine_embedding_lookups: bool = False,
    combine_matmuls: bool = False,
    max_cross_replica_sum_buffer_size: int = 0,
    max_reduce_scatter_buffer_size: int = 0,
    max_inter_ipu_copies_buffer_size: int = 0,
    max_send_recv_cluster_size: int = 0,
    minimum_remote_tensor_size: int = 128,
    merge_remote_buffers: bool = False,
    gather_simplifier: bool = True,
    triangular_solve_expander_block_size: int = 0,
    cholesky_block_size: int = 0,
    enable_fast_math: bool = False,
) -> IpuOptions:
    return _set(
        opts,
        opts.optimizations,
        combine_embedding_lookups=combine_embedding_lookups,
        combine_matmuls=combine_matmuls,
        maximum_cross_replica_sum_buffer_size=max_cross_replica_sum_buffer_size,
        maximum_reduce_scatter_buffer_size=max_reduce_scatter_buffer_size,
        maximum_inter_ipu_copies_buffer_size=max_inter_ipu_copies_buffer_size,
        maximum_send_recv_cluster_size=max_send_recv_cluster_size,
        minimum_remote_tensor_size=minimum_remote_tensor_size,
        merge_remote_buffers=merge_remote_buffers,
        enable_gather_simplifier=gather_simplifier,
        triangular_solve_expander_block_size=triangular_solve_expander_block_size,
        cholesky_block_size=cholesky_block_size,
        enable_fast_math=enable_fast_math,
    )


def set_norm_options(opts: IpuOptions, use_stable_statistics: bool = False) -> IpuOptions:
    return _set(opts, opts.norms, use_stable_statistics=use_stable_statistics)


def set_compilation_options(opts: IpuOptions, compilation_options: Any = None) -> IpuOptions:
    return _add(opts, opts.compilation_poplar_options, compilation_options)


def set_convolution_options(opts: IpuOptions, convolution_options: Any = None) -> IpuOptions:
    return _add(opts, opts.convolutions.poplar_options, convolution_options)


def set_pooling_options(opts: IpuOptions, pooling_options: Any = None) -> IpuOptions:
    return _add(opts, opts.pooling.poplar_options, pooling_options)


def set_matmul_options(
    opts: IpuOptions, matmul_options: Any = None, clear_pass_type: bool = False
) -> IpuOptions:
    _set(opts, opts.matmuls, clear_pass_type=clear_pass_type)
    return _add(opts, opts.matmuls.poplar_options, matmul_options)


def set_gcl_options(opts: IpuOptions, num_io_tiles: int = 0, gcl_options: Any = None) -> IpuOptions:
    _set(opts, opts.io_tiles, num_io_tiles=num_io_tiles)
    return _add(opts, opts.gcl_poplar_options, gcl_options)


def set_io_tile_options(
    opts: IpuOptions, num_io_tiles: int, place_ops_on_io_tiles: bool | None = None
) -> IpuOptions:
    return _set(
        opts, opts.io_tiles, num_io_tiles=num_io_tiles, place_ops_on_io_tiles=place_ops_on_io_tiles
    )


def set_ipu_model_options(
    opts: IpuOptions,
    compile_ipu_code: bool = True,
    tiles_per_ipu: int | None = None,
    ipu_model_version: str | None = None,
) -> IpuOptions:
    return _set(
        opts,
        opts.ipu_model,
        compile_ipu_code=compile_ipu_code,
        tiles_per_ipu=tiles_per_ipu or 0,
        version=ipu_model_version or "ipu2",
    )


def set_serialization_options(opts: IpuOptions, output_folder: str = "") -> IpuOptions:
    return _set(opts, opts, serialization_output_folder=output_folder)


def set_transfer_options(opts: IpuOptions, use_verified_transfers: bool = False) -> IpuOptions:
    return opts


def set_report_options(
    opts: IpuOptions,
    report_options: Any = None,
    graph_options: Any = None,
    execution_options: Any = None,
) -> IpuOptions:
    return opts


def _ordinal(device: str) -> int:
    return int(tf.DeviceSpec.from_string(device).device_index or 0)


def get_num_of_ipus_in_device(ipu_device: str, device: str = "cpu") -> int:
    ipus = system.settings.ipus
    if _ordinal(ipu_device) >= len(ipus):
        raise ValueError(located(f"{ipu_device} is not configured."))
    count = ipus[_ordinal(ipu_device)]
    return 1 if count is None else count


def reset_ipu_seed(
    seed: int,
    device: str = "/device:IPU:0",
    cpu_device: str = "cpu",
    experimental_identical_replicas: bool = False,
) -> None:
    state = system.RandomState(int(seed), experimental_identical_replicas)
    system.random_states[_ordinal(device)] = state


def move_variable_initialization_to_cpu(graph: Any = None) -> None:
    """They are initialised there anyway."""


def extract_all_strings_from_event_trace(events: Iterable[bytes]) -> str:
    return "\n\n".join(event.decode() for event in events)
