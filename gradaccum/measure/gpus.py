"""GPUs that XLA's CUDA compiler can compile for, on a machine without them.

The A100's and H100's figures are those of `a100_sxm_40`, `a100_sxm_80` and
`h100_sxm` in XLA's xla/backends/gpu/target_config/specs. The T4's and L4's are
from published outputs of NVIDIA's `deviceQuery`, and its tuning guides.
"""

import functools
from importlib import metadata
import os
from typing import Any

import jax
from jax.experimental import topologies
import numpy as np

# Bytes of memory, its GB per second, and MiB of L2 cache; compute capability;
# GHz; cores, and the FPUs, threads and KiB of shared memory of each.
_SPECS = {
  't4': (15642329088, 320, 4, 75, 1.59, 40, 64, 1024, 64),
  'l4': (23612293120, 300, 48, 89, 2.04, 58, 128, 1536, 100),
  'a100': (42298834944, 1555, 40, 80, 1.41, 108, 64, 2048, 164),
  'a100-80gb': (85100068864, 2039, 40, 80, 1.41, 108, 64, 2048, 164),
  'h100': (84942979072, 3352, 50, 90, 1.98, 132, 128, 2048, 228),
}


def limit_mb(name: str) -> int:
  """Returns the MiB that JAX claims by default: three quarters of them all."""
  return _spec(name)[0] * 3 // 4 // 2**20


def mesh_like(mesh: Any, name: str) -> jax.sharding.Mesh:
  """Returns a mesh of those GPUs, with the axes of a real or abstract mesh."""
  grid = np.reshape(devices(name, mesh.size), mesh.axis_sizes)
  return jax.sharding.Mesh(grid, mesh.axis_names, mesh.axis_types)


@functools.cache
def devices(name: str, count: int = 1) -> list:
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
  wanted, found = metadata.version('jaxlib'), 'it is not installed'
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


def _spec(name: str) -> tuple:
  if str(name).lower() not in _SPECS:
    raise ValueError(f'gpu={name!r} is unknown. Choose from {list(_SPECS)}.')
  return _SPECS[name.lower()]


def _description(name: str) -> str:
  memory, speed, l2, capability, ghz, cores, fpus, threads, shared = _spec(name)
  major, minor = divmod(capability, 10)
  reserved = 1 if major >= 8 else 0  # KiB of each block's shared memory.
  return f"""
      platform_name: "CUDA" device_description_str: "{name.upper()}"
      dnn_version_info {{ major: 9 minor: 10 }}
      gpu_device_info {{
        cuda_compute_capability {{ major: {major} minor: {minor} }}
        device_memory_size: {memory} memory_bandwidth: {speed * 10**9}
        l2_cache_size: {l2 * 2**20} clock_rate_ghz: {ghz} core_count: {cores}
        fpus_per_core: {fpus} threads_per_core_limit: {threads}
        threads_per_warp: 32 threads_per_block_limit: 1024
        shared_memory_per_core: {shared * 1024} shared_memory_per_block: 49152
        shared_memory_per_block_optin: {(shared - reserved) * 1024}
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647
        block_dim_limit_y: 65535 block_dim_limit_z: 65535 }}"""
