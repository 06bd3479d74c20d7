"""These fail when a private name of another library moves. Nothing is started or downloaded."""

import jax.numpy as jnp
import pytest

from fedjax_ssp import patching


def test_jax_says_that_it_has_started():
    jnp.zeros(1)
    assert patching.jax_has_started() is True


@pytest.mark.slow
def test_tfds_can_be_kept_from_long_retries():
    from tensorflow_datasets.core.download import downloader
    from tensorflow_datasets.core.utils import gcs_utils

    patching.keep_tfds_from_google_storage()
    with patching.with_few_tfds_retries():
        assert gcs_utils._is_gcs_disabled and downloader.MAX_RETRIES == 3


@pytest.mark.slow
def test_ray_can_be_given_its_own_address():
    services = pytest.importorskip("ray._private.services", reason="needs the ray extra")
    original = services.node_ip_address_from_perspective
    with patching.ray_kept_local("127.0.0.1"):
        assert services.node_ip_address_from_perspective is not original
    assert services.node_ip_address_from_perspective is original
