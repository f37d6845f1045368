import json
import socket
from functools import partial

import jax
import pytest

import jti
from benchmarks.problems import gaussian
from jti.engine.options import Options
from jti.engine.run import Run
from jti.runtime import memory
from jti.tempering.chunk import run_chunk

SCRIPT = """
import json, sys, jax
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
if len(sys.argv) > 2:
    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address,
                               cluster_detection_method="deactivate")
import jti
from benchmarks.problems import gaussian
result = jti.evidence(jax.random.key(0), gaussian(2).model, tolerance=0.005)
print(json.dumps([result.log_evidence, result.std_error]))
"""


def answer(process):
    return json.loads(process.communicate(timeout=300)[0].splitlines()[-1])


@pytest.mark.slow
def test_several_devices_and_hosts_agree_with_one(python, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    hosts = []
    for index in range(2):
        monkeypatch.setenv("PYTHONHASHSEED", str(index))  # these order Normal's fields differently
        hosts.append(python(SCRIPT, 1, port, index))
    try:
        first, second = map(answer, hosts)
    finally:
        for host in hosts:
            host.kill()
    one, (value, error) = map(answer, [python(SCRIPT, 1), python(SCRIPT, 4)])
    assert first == second == pytest.approx(one, abs=1e-9)
    assert abs(value - gaussian(2).truth) < 4 * error


@pytest.mark.parametrize("kernel", ["hmc", "nuts", "random_walk"])
def test_the_chunk_lowers_for_cuda_without_callbacks(kernel, key):
    sampler = Run(key, gaussian(3).model, Options(kernel=kernel)).sampler
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), sampler.blank_chunk()[1:]
    )
    exported = jax.export.export(jax.jit(partial(run_chunk, sampler.plan)), platforms=["cuda"])(
        *arguments
    )
    assert exported.platforms == ("cuda",)
    assert "stablehlo.while" in exported.mlir_module()
    assert "custom_call" not in exported.mlir_module()


def test_a_batch_split_for_memory_gives_the_same_answer(key, monkeypatch):
    whole = jti.evidence(key, gaussian(2).model)
    monkeypatch.setattr(memory, "CPU_BLOCK_BYTES", 600)
    if jax.default_backend() == "cpu":
        assert Run(key, gaussian(2).model, Options()).sampler.plan.block == 8
    assert jti.evidence(key, gaussian(2).model).log_evidence == pytest.approx(
        whole.log_evidence, abs=whole.std_error
    )


def test_an_accelerators_width(key, monkeypatch, assert_right):
    monkeypatch.setattr(memory, "CPU_WIDTH", memory.ACCELERATOR_WIDTH)
    result = jti.evidence(key, gaussian(2).model)
    assert result.chains >= 2 * memory.ACCELERATOR_WIDTH
    assert_right(result, gaussian(2).truth)
