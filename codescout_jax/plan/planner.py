"""Compile each program of a run, and count all that a device holds while it runs."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax

from codescout_jax.config.model import LoraSettings
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.step import Compute
from codescout_jax.models.kernels import paths
from codescout_jax.models.load import abstract_model
from codescout_jax.models.sharding import make_mesh
from codescout_jax.models.source import ModelSource
from codescout_jax.plan import hardware, samplers
from codescout_jax.plan.advice import Advice, advise
from codescout_jax.plan.checks import check_settings
from codescout_jax.plan.duration import Known, Span, Workload
from codescout_jax.plan.hlo import Collective, collectives, kernel_calls
from codescout_jax.plan.programs import Program, programs
from codescout_jax.runtime.accelerators import ACCELERATORS

logger = logging.getLogger(__name__)

_TPU_REFUSAL = re.compile(r"(HLO temporaries \(|memory space hbm\. Used )([\d.]+)([KMGT])")


@dataclass(frozen=True)
class Phase:
    """What a device holds, and what crosses between devices, while one program runs."""

    stage: str
    name: str
    memory: dict[str, int]
    """Bytes a device, by what holds them."""
    collectives: list[Collective] = field(default_factory=list)
    kernel_calls: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """Whether a run fits, and how long it takes. Bytes are those of one trainer device."""

    device: str
    devices: int
    mesh: dict[str, int]
    context: int
    row_tokens: int
    dtype: str
    kernels: str
    fused_kernel: bool
    """Whether every program that runs the model calls a fused attention kernel."""
    peak_bytes: int
    capacity_bytes: int
    limit_bytes: int
    fits: bool
    phases: list[Phase]
    server_cache_tokens: int | None
    engine_cache_tokens: int | None
    advice: list[Advice]
    hours: Span
    cost: Span | None
    """Of all the devices, in the currency of the price."""
    assumptions: list[str]


def make_plan(
    config: Config,
    devices: Sequence[jax.Device],
    known: Known | None = None,
    price: float | None = None,
) -> Plan:
    """Compile the run for the trainer's devices, which need not be attached.

    `price` is that of one device for an hour.
    """
    check_settings(config)
    source = ModelSource.open(config.model, weights=False)
    shape = source.config
    mesh = make_mesh(config.mesh, devices)
    shape.check_context(config.context)
    compute = Compute.choose(mesh, shape, config.model, config.trainer, config.context)
    phases = _training_phases(config, _compilable(compute), source)
    model_runs = [phase for phase in phases if phase.name != "apply"]
    fused = compute.kernels.name == "cudnn" or all(
        any("attention" in call for call in phase.kernel_calls) for phase in model_runs
    )

    capacity = ACCELERATORS[config.hardware.device].memory
    limit = hardware.memory_limit(config.hardware, os.environ)
    sampling = None
    if samplers.samples(config):
        first_host = devices[: hardware.trainer_devices_a_host(config)]
        if len(first_host) < len(devices):
            gathered = samplers.model_bytes(shape, compute.dtype) // len(first_host)
            memory = phases[-1].memory | {"gradient": 0, "temporaries": gathered}
            phases.append(Phase(phases[-1].stage, "publish", memory))
        if config.engine.kind == "jax":
            trainer_bytes = sum(_peak(phases).values())
            sampling = samplers.builtin_engine(
                config, shape, first_host, compute.dtype, limit=limit, trainer_bytes=trainer_bytes
            )
        else:
            sampling = samplers.sglang_servers(config, shape, compute.dtype, capacity)
        phases = [replace(phase, memory=phase.memory | sampling.memory) for phase in phases]

    peak = _peak(phases)
    fits = sum(peak.values()) < limit
    advice = []
    if not fits:
        advice = advise(config, shape, mesh, peak, limit) + _lora_if_it_fits(config, devices)
    workload = Workload(config, shape, compute.dtype, mesh.size, fused, sampling)
    hours, assumptions = workload.duration(known or Known())
    an_hour = (price or 0) * config.hardware.count
    cache_tokens = sampling.cache_tokens if sampling else None
    return Plan(
        device=config.hardware.device,
        devices=mesh.size,
        mesh=dict(mesh.shape),
        context=config.context,
        row_tokens=compute.layout.budgets[-1].tokens,
        dtype=compute.dtype.name,
        kernels=compute.kernels.name,
        fused_kernel=fused,
        peak_bytes=sum(peak.values()),
        capacity_bytes=capacity,
        limit_bytes=limit,
        fits=fits,
        phases=phases,
        server_cache_tokens=cache_tokens if config.server_gpus else None,
        engine_cache_tokens=cache_tokens if config.engine.kind == "jax" else None,
        advice=advice,
        hours=hours,
        cost=None if price is None else Span(hours.low * an_hour, hours.high * an_hour),
        assumptions=assumptions,
    )


def training_bytes(config: Config, compute: Compute, source: ModelSource) -> int:
    """The most that training holds on a device. It compiles the run's programs to find out."""
    return sum(_peak(_training_phases(config, compute, source)).values())


def _training_phases(config: Config, compute: Compute, source: ModelSource) -> list[Phase]:
    model = abstract_model(source, compute.mesh)
    # Kernels tune themselves to this device as they are traced. It must not be another host's.
    devices = compute.mesh.devices.flat
    own = next((own for own in devices if own.process_index == jax.process_index()), devices[0])
    with jax.default_device(own):
        traced = list(programs(config, compute, model))
    return [compile_phase(program) for program in traced]


def _peak(phases: Sequence[Phase]) -> dict[str, int]:
    return max((phase.memory for phase in phases), key=lambda memory: sum(memory.values()))


def _compilable(compute: Compute) -> Compute:
    """cuDNN builds its kernels only beside a GPU, so something of their shapes stands in."""
    if compute.kernels.name != "cudnn":
        return compute
    from codescout_jax.models.kernels.cudnn import CudnnTiles, same_shapes

    attend_row = partial(paths.attend_row, CudnnTiles(same_shapes))
    return replace(compute, routes=(replace(compute.kernels, attend_row=attend_row),))


def _lora_if_it_fits(config: Config, devices: Sequence[jax.Device]) -> list[Advice]:
    if config.model.lora:
        return []
    logger.info("It does not fit. Planning it with LoRA.")
    lora = LoraSettings()
    model = config.model.model_copy(update={"lora": lora})
    plan = make_plan(config.model_copy(update={"model": model}), devices)
    if not plan.fits:
        return []
    reason = (
        f"With adapters it fits, at a peak of {plan.peak_bytes / 1024**3:.1f} GiB. "
        "They want about ten times the learning rate."
    )
    return [Advice([f"model.lora.rank={lora.rank}"], reason)]


def compile_phase(program: Program) -> Phase:
    """Compile one program and count its memory."""
    logger.info("Compiling %s (%s).", program.name, program.stage)
    held = program.resident
    try:
        compiled = program.lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        # The TPU compiler refuses a program that is too big, and says how big.
        used = _TPU_REFUSAL.search(str(error))
        if not used:
            raise CodeScoutError(
                f"The program '{program.name}' does not compile: {error!s:.1000}"
            ) from error
        needed = int(float(used[2]) * 1024 ** ("KMGT".index(used[3]) + 1))
        if "Used" in used[1]:  # This form of the message counts the arguments too.
            needed -= program.resident_arguments
        return Phase(program.stage, program.name, held | {"temporaries": needed})
    sizes = compiled.memory_analysis()
    text = compiled.as_text()
    assert sizes is not None and text is not None
    needed = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    needed += sizes.generated_code_size_in_bytes
    needed += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    # The compiler leaves out arguments that it does not use, so the difference can be too low.
    temporaries = max(needed - program.resident_arguments, sizes.temp_size_in_bytes)
    memory = held | {"temporaries": temporaries}
    return Phase(program.stage, program.name, memory, collectives(text), kernel_calls(text))
