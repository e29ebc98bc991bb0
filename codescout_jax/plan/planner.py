"""Compile each program of a run, and count all that a device holds while it runs."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax

from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.step import Compute
from codescout_jax.models.load import abstract_model
from codescout_jax.models.sharding import make_mesh
from codescout_jax.models.source import ModelSource
from codescout_jax.plan import hardware, samplers
from codescout_jax.plan.advice import Advice, advise
from codescout_jax.plan.checks import check_settings
from codescout_jax.plan.hlo import Collective, collectives, kernel_calls
from codescout_jax.plan.programs import Program, programs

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
    """Whether a run fits, and why. Bytes are those of one of the trainer's devices."""

    device: str
    devices: int
    mesh: dict[str, int]
    context: int
    row_tokens: int
    kernels: str
    fused_kernel: bool
    """Whether every program that runs the model calls a fused attention kernel."""
    peak_bytes: int
    capacity_bytes: int
    limit_bytes: int
    fits: bool
    phases: list[Phase]
    server_cache_tokens: int | None
    advice: list[Advice]


def make_plan(config: Config, devices: Sequence[jax.Device]) -> Plan:
    """Compile the run for the trainer's devices, which need not be attached."""
    check_settings(config)
    source = ModelSource.open(config.model, weights=False)
    mesh = make_mesh(config.mesh, devices)
    source.config.check_context(config.context)
    model = abstract_model(source, mesh)
    compute = Compute.choose(mesh, source.config, config.model, config.trainer, config.context)
    trainer_devices = hardware.trainer_device_count(config)
    first_host = devices[: hardware.first_host_count(config.hardware, trainer_devices)]
    capacity = hardware.CAPACITY[config.hardware.device]
    samples = samplers.samples(config)
    engine: dict[str, int] = {}
    server_cache_tokens = None
    if samples:
        engine = samplers.engine_memory(
            config.engine, config.rollout.context, source.config, first_host, compute.dtype
        )
        server_cache_tokens = samplers.server_cache_tokens(
            config.engine, source.config, compute.dtype, capacity
        )

    with jax.default_device(devices[0]):  # kernels tune themselves to it as they are traced
        traced = list(programs(config, compute, model))
    phases = [compile_phase(program, engine) for program in traced]
    if len(first_host) < len(devices) and samples:
        gathered = samplers.model_bytes(source.config, compute.dtype) // len(first_host)
        memory = phases[-1].memory | {"gradient": 0, "temporaries": gathered}
        phases.append(Phase(phases[-1].stage, "publish", memory))

    peak = max((phase.memory for phase in phases), key=lambda memory: sum(memory.values()))
    limit = hardware.memory_limit(config.hardware, os.environ)
    fits = sum(peak.values()) < limit
    model_runs = [phase for phase in phases if phase.name not in ("apply", "publish")]
    fused = all(any("attention" in call for call in phase.kernel_calls) for phase in model_runs)
    return Plan(
        device=config.hardware.device,
        devices=mesh.size,
        mesh=dict(mesh.shape),
        context=config.context,
        row_tokens=compute.layout.budgets[-1].tokens,
        kernels=compute.kernels.name,
        fused_kernel=fused,
        peak_bytes=sum(peak.values()),
        capacity_bytes=capacity,
        limit_bytes=limit,
        fits=fits,
        phases=phases,
        server_cache_tokens=server_cache_tokens,
        advice=[] if fits else advise(config, source.config, mesh, peak, limit),
    )


def compile_phase(program: Program, engine: dict[str, int]) -> Phase:
    """Compile one program and count its memory. `engine` is what the sampler holds meanwhile."""
    logger.info("Compiling %s (%s).", program.name, program.stage)
    held = program.resident | engine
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
