import io
import json
import os
import zipfile

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxem

MODEL = jaxem.Mixture(jaxem.Gaussian(), 2)
MEAN, CHOLESKY = [[0.0, 1.0], [2.0, 3.0]], [[2.0, 0.0], [1.0, 0.5]]


def gaussians(mean=MEAN, cholesky=CHOLESKY):
    return MODEL.params(weights=[0.25, 0.75], components={"mean": np.array(mean), "cholesky": np.array(cholesky)})


@pytest.fixture
def path(tmp_path):
    jaxem.save(tmp_path / "fit.npz", MODEL, gaussians())
    return tmp_path / "fit.npz"


def rewrite(path, edit=lambda header: None, **arrays):
    with np.load(path) as file:
        members = dict(file) | arrays
    header = json.loads(members["header"].item())
    edit(header)
    members["header"] = np.array(json.dumps(header).encode())
    np.savez(path, **{name: array for name, array in members.items() if array is not None})


def test_numpy_alone_reads_the_values(path):
    with np.load(path) as file:
        assert_allclose(file["values/weights"], [0.25, 0.75], rtol=1e-6)
        assert_allclose(file["values/components/cholesky"], [CHOLESKY] * 2, rtol=1e-6)
        assert json.loads(file["header"].item())["version"] == 1


def test_a_cluster_too_thin_for_a_float32_covariance_survives(path):
    jaxem.save(path, MODEL, gaussians(cholesky=[[1.0, 0.0], [1.0, 1e-5]]))
    assert_allclose(jaxem.load(path)[1].components.cholesky[:, 1, 1], 1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_float_type_is_kept(dtype, path, x64):
    jaxem.save(path, MODEL, gaussians(np.array(MEAN, dtype), np.array(CHOLESKY, dtype)))
    assert {leaf.dtype for leaf in jax.tree.leaves(jaxem.load(path)[1])} == {np.dtype(dtype)}


def test_without_x64_float64_is_rounded_only_if_that_is_harmless(path):
    with jax.enable_x64(True):
        near, far = gaussians(), gaussians(np.add(MEAN, 1e9))
    jaxem.save(path, MODEL, near)
    assert_allclose(jaxem.load(path)[1].components.mean, np.float32(MEAN), strict=True)
    jaxem.save(path, MODEL, far)
    with pytest.raises(ValueError, match="float32 would destroy"):
        jaxem.load(path)
    with jax.enable_x64(True):
        assert_allclose(jaxem.load(path)[1].components.mean - 1e9, MEAN)


def test_a_cut_file_is_refused_at_any_length(path):
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            jaxem.load(path)


def test_a_changed_byte_is_refused_or_changes_nothing(path, rng):
    whole, refused = path.read_bytes(), 0
    for place in rng.choice(len(whole), 150, replace=False):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        try:
            assert_allclose(jaxem.load(path)[1].components.mean, MEAN)
        except ValueError:
            refused += 1
    assert refused > 75


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header.update(version=2), "newer"),
        (lambda header: header.update(format="other"), "did not write"),
        (lambda header: header.update(model=3), "no model"),
        (lambda header: header.pop("values"), "do not make a model"),
        (lambda header: header["model"].update({"class": "fit"}), "names the class 'fit'"),
        (lambda header: header["model"]["arguments"].update(k=10**12), "shape"),
        (lambda header: header["model"]["arguments"].update(colour="red"), "colour"),
    ],
)
def test_a_bad_header_is_explained(edit, message, path):
    rewrite(path, edit)
    with pytest.raises(ValueError, match=message):
        jaxem.load(path)


@pytest.mark.parametrize(
    ("weights", "message"),
    [(None, "lacks the array"), (np.array([{}, {}]), "holds object"), (np.array([np.nan, 1], "f4"), "weights must")],
)
def test_a_bad_array_is_explained(weights, message, path):
    rewrite(path, **{"values/weights": weights})
    with pytest.raises(ValueError, match=message):
        jaxem.load(path)


def test_other_files_are_foreign(path):
    np.savez(path, x=np.ones(3))
    with pytest.raises(ValueError, match="did not write"):
        jaxem.load(path)
    with pytest.raises(FileNotFoundError):
        jaxem.load(path.with_name("absent.npz"))


def test_stated_sizes_are_checked_before_memory_is_taken(path):
    with pytest.raises(ValueError, match="over the limit of 100"):
        jaxem.load(path, max_bytes=100)
    stated = io.BytesIO()
    np.lib.format.write_array_header_1_0(stated, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("values/more.npy", stated.getvalue())
    with pytest.raises(ValueError, match="states a size of 4000000000000 bytes"):
        jaxem.load(path)


def test_small_arrays_cannot_ask_for_large_parameters(path):
    shared = {"weights": np.ones(200), "components/mean": np.zeros((200, 20)), "components/cholesky": np.eye(20)}
    rewrite(path, lambda h: h["model"]["arguments"].update(k=200), **{f"values/{n}": a for n, a in shared.items()})
    with pytest.raises(ValueError, match="its parameters would take"):
        jaxem.load(path, max_bytes=100_000)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        jaxem.save(path, MODEL, gaussians(np.add(MEAN, 1)))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_what_could_not_be_loaded_is_not_written(path):
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 3), gaussians())
    for model, params in [(MODEL, batch), (MODEL, {"weights": 1.0}), (jaxem.Mixture(jaxem.Gaussian(), 3), gaussians())]:
        with pytest.raises(ValueError, match="one fit of this model"):
            jaxem.save(path, model, params)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda params: jaxem.save(path, MODEL, params))(gaussians())
