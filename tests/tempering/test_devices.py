import json
import socket
from functools import partial

import jax
import numpy as np
import pytest

import jti
from benchmarks.problems import gaussian, regression
from jti.engine.options import Options
from jti.engine.run import Run
from jti.runtime import memory
from jti.runtime.mesh import Mesh
from jti.runtime.particles import Particles
from jti.runtime.population import Population
from jti.tempering.sweeps import blank_chunk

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
jti.runtime.memory._needs_mesh = lambda devices: True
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
    one, (value, error) = map(answer, [python(SCRIPT, 2), python(SCRIPT, 4)])
    assert first == second == pytest.approx(one, abs=1e-9)
    assert abs(value - gaussian(2).truth) < 4 * error


@pytest.mark.parametrize("kernel", ["hmc", "nuts", "random_walk"])
def test_the_chunk_lowers_for_cuda_without_callbacks(kernel, key):
    sampler = Run(key, gaussian(3).model, Options(kernel=kernel)).sampler
    program, shared, groups = blank_chunk(sampler)
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype),
        (shared, sampler.devices.gather(groups)[0]),
    )
    chunk = jax.jit(partial(program.function, sampler.plan))
    exported = jax.export.export(chunk, platforms=["cuda"])(*arguments)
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


@pytest.mark.parametrize("kind", [Mesh, memory.Threads])
def test_a_population_keeps_its_members_through_any_picking_and_joining(kind):
    rng, devices = np.random.default_rng(0), kind(jax.devices()[:1], 3)
    hosts = [Particles(*rng.normal(size=(3, count, 3))) for count in (1, 7, 20)]
    population = Population.joined([Population.from_host(devices, part) for part in hosts])
    expected = np.concatenate([part.state for part in hosts])
    for count in (50, 11, 2):
        members = rng.integers(population.length, size=count)
        population, expected = population.take(members).compacted(), expected[members]
        np.testing.assert_array_equal(population.on_host().state, expected)
        np.testing.assert_array_equal(population.on_host().terms, population.terms)


def test_a_costly_model_takes_every_core_and_resumes_on_fewer(
    key, monkeypatch, tmp_path, assert_right
):
    case, path = regression(3, 2000), tmp_path / "run"
    monkeypatch.setattr(memory, "cores", lambda: 5)
    if jax.default_backend() == "cpu":
        groups = [
            Run(key, model, Options(**options)).sampler.devices.groups
            for model, options in [
                (case.model, {}),
                (gaussian(2).model, {}),
                (case.model, {"max_evaluations": 1e6}),
            ]
        ]
        assert groups == [5, 2, 2]
    rough = jti.evidence(key, case.model, checkpoint=path)
    monkeypatch.setattr(memory, "cores", lambda: 2)
    fine = jti.evidence(key, case.model, checkpoint=path, tolerance=rough.std_error / 2)
    assert fine.chains == rough.chains
    assert_right(rough, case.truth)
    assert_right(fine, case.truth)


@pytest.mark.slow
def test_compare_gives_each_model_an_accelerator(python):
    script = """
import json, jax
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
import jti
from benchmarks.problems import gaussian
from jti.runtime import memory, mesh
memory.is_accelerator, memory.ACCELERATOR_WIDTH = lambda device: True, 64
places, run = set(), mesh.Mesh.run
mesh.Mesh.run = lambda self, *rest: places.add(self.devices) or run(self, *rest)
cases = {scale: gaussian(2, prior_scale=scale) for scale in (1.0, 3.0, 10.0)}
results = jti.compare(jax.random.key(0), {name: case.model for name, case in cases.items()}).results
scores = [(r.log_evidence - cases[name].truth) / r.std_error for name, r in results.items()]
print(json.dumps([sorted([device.id for device in place] for place in places), scores]))
"""
    places, scores = answer(python(script))
    assert places == [[0], [1]]
    assert len(scores) == 3
    assert max(map(abs, scores)) < 4
