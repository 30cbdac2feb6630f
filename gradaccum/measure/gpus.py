"""GPUs that XLA's CUDA compiler can compile for, on a machine without them.

The A100's and H100's figures are those of `a100_sxm_40`, `a100_sxm_80` and
`h100_sxm` in XLA's xla/backends/gpu/target_config/specs. The T4's and L4's are
from published outputs of NVIDIA's `deviceQuery`, and its tuning guides.
"""

import functools
from importlib import metadata
import os
from typing import NamedTuple

import jax
from jax.experimental import topologies
import numpy as np


class _Spec(NamedTuple):
  memory_bytes: int
  gb_per_second: int
  l2_cache_mib: int
  capability: tuple[int, int]
  ghz: float
  cores: int
  fpus_per_core: int
  threads_per_core: int
  shared_kib_per_core: int


_SPECS = {
  't4': _Spec(15642329088, 320, 4, (7, 5), 1.59, 40, 64, 1024, 64),
  'l4': _Spec(23612293120, 300, 48, (8, 9), 2.04, 58, 128, 1536, 100),
  'a100': _Spec(42298834944, 1555, 40, (8, 0), 1.41, 108, 64, 2048, 164),
  'a100-80gb': _Spec(85100068864, 2039, 40, (8, 0), 1.41, 108, 64, 2048, 164),
  'h100': _Spec(84942979072, 3352, 50, (9, 0), 1.98, 132, 128, 2048, 228),
}


def limit_mb(name: str) -> int:
  """Returns the MiB that JAX claims by default: three quarters of them all."""
  return _spec(name).memory_bytes * 3 // 4 // 2**20


def mesh_like(
  mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh, name: str
) -> jax.sharding.Mesh:
  """Returns a mesh of those GPUs, with the axes of a real or abstract mesh."""
  grid = np.reshape(devices(name, mesh.size), mesh.axis_sizes)
  return jax.sharding.Mesh(grid, mesh.axis_names, mesh.axis_types)


@functools.cache
def devices(name: str, count: int = 1) -> list[jax.Device]:
  """Returns GPUs that a step can be compiled for, though not run on."""
  describe = functools.partial(
    topologies.get_topology_desc,
    platform='cuda',
    topology=f'1x1x{count}',
    target_config=_description(name),
  )
  plugin = _plugin()
  jax.devices()  # From here on, JAX won't take the plug-in for its back end.
  try:
    return describe().devices
  except RuntimeError:  # The plug-in found no CUDA, and so did not register.
    os.environ['JAX_SKIP_CUDA_CONSTRAINTS_CHECK'] = '1'
    plugin.load().initialize()
    del os.environ['JAX_SKIP_CUDA_CONSTRAINTS_CHECK']
    return describe().devices


def _plugin() -> metadata.EntryPoint:
  """Finds the CUDA compiler. Another version than jaxlib's may crash."""
  wanted = metadata.version('jaxlib')
  found = 'it is not installed'
  for plugin in metadata.entry_points(group='jax_plugins'):
    if 'cuda' in plugin.name and plugin.dist:
      if plugin.dist.version == wanted:
        return plugin
      found = f'{plugin.dist.name} is at {plugin.dist.version}'
  raise ImportError(
    f"gpu= needs XLA's CUDA compiler for jaxlib {wanted}, but {found}. On "
    "Linux, install gradaccum's extra `gpu-compiler`, which is: pip install "
    f"'jax[cuda12-local]=={wanted}' nvidia-cuda-nvcc-cu12"
  )


def _spec(name: str) -> _Spec:
  if str(name).lower() not in _SPECS:
    raise ValueError(f'gpu={name!r} is unknown. Choose from {list(_SPECS)}.')
  return _SPECS[name.lower()]


def _description(name: str) -> str:
  """Returns the GPU as the text of XLA's `GpuTargetConfigProto`."""
  spec = _spec(name)
  major, minor = spec.capability
  shared_bytes = spec.shared_kib_per_core * 1024
  reserved_bytes = 1024 if major >= 8 else 0  # Of each block's shared memory.
  return f"""
      platform_name: "CUDA"
      device_description_str: "{name.upper()}"
      dnn_version_info {{ major: 9 minor: 10 }}
      gpu_device_info {{
        cuda_compute_capability {{ major: {major} minor: {minor} }}
        device_memory_size: {spec.memory_bytes}
        memory_bandwidth: {spec.gb_per_second * 10**9}
        l2_cache_size: {spec.l2_cache_mib * 2**20}
        clock_rate_ghz: {spec.ghz}
        core_count: {spec.cores}
        fpus_per_core: {spec.fpus_per_core}
        threads_per_core_limit: {spec.threads_per_core}
        threads_per_warp: 32
        threads_per_block_limit: 1024
        shared_memory_per_core: {shared_bytes}
        shared_memory_per_block: 49152
        shared_memory_per_block_optin: {shared_bytes - reserved_bytes}
        registers_per_core_limit: 65536
        registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647
        block_dim_limit_y: 65535
        block_dim_limit_z: 65535
      }}"""
