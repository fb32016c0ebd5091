"""Options of a session and of a run, under ONNX Runtime's names."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum

from ._errors import InvalidArgument

EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_SESSION_ENTRIES_WITHOUT_EFFECT = (
    "optimization.disable_specified_optimizers",
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "session.disable_aot_function_inlining",
    "session.disable_cpu_ep_fallback",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.dynamic_block_base",
    "session.enable_quant_qdq_cleanup",
    "session.force_spinning_stop",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.intra_op_thread_affinities",
    "session.load_model_format",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",
    "session.strict_shape_type_inference",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.x64quantprecision",
)
_RUN_ENTRIES_WITHOUT_EFFECT = (
    "disable_synchronize_execution_providers",
    "gpu_graph_id",
    "memory.enable_memory_arena_shrinkage",
)


def check_known(kind: str, name: str, known: Collection[str]) -> None:
    """Refuses a name that is not known, and suggests the nearest one that is."""
    if name not in known:
        by_lower_case = {each.lower(): each for each in known}
        near = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.8)
        hint = f"did you mean {by_lower_case[near[0]]!r}?" if near else f"the known ones are {', '.join(sorted(known))}"
        raise InvalidArgument(f"unknown {kind} {name!r}; {hint}")


class GraphOptimizationLevel(IntEnum):
    """Has no effect: every model is optimized fully."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Has no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Has no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """Settings of an `InferenceSession`. Of the attributes, only the first three have an effect."""

    enable_profiling: bool = False
    profile_file_prefix: str = "sardonyx_profile"
    intra_op_num_threads: int = 0

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the size of every input dimension of this name. Inputs of another size are then refused."""
        self._sizes[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Only the entry that names the folder of external data, for a model given as bytes, has an effect."""
        check_known("session config entry", key, (EXTERNAL_DATA_FOLDER, *_SESSION_ENTRIES_WITHOUT_EFFECT))
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value that `add_session_config_entry` was given."""
        return _entry(self._entries, key)


@dataclass(slots=True)
class RunOptions:
    """Settings of a run. Setting `terminate` from another thread cancels every run that uses these options."""

    terminate: bool = False

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """No entry has an effect."""
        check_known("run config entry", key, _RUN_ENTRIES_WITHOUT_EFFECT)
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value that `add_run_config_entry` was given."""
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidArgument(f"the config entry {key!r} was never set")
    return entries[key]


def set_default_logger_severity(severity: int) -> None:
    """Has no effect: Sardonyx reports through Python's `warnings`."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect: Sardonyx reports through Python's `warnings`."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect: NVIDIA's libraries are found when a session first needs them."""


def disable_telemetry_events() -> None:
    """Has no effect: Sardonyx has no telemetry."""


def enable_telemetry_events() -> None:
    """Has no effect: Sardonyx has no telemetry."""
