"""A Ray cluster on this machine that listens on loopback and contacts nothing else."""

import contextlib
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def local_cluster(cpus: int) -> Iterator[None]:
    """Enter it before anything imports Ray, which reads some of these settings only then."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray is already imported, so it cannot be kept to loopback")
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        # Unless it finds this file in the home folder, Ray asks three clouds' metadata services
        # where it runs, even with the dashboard and usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
        settings = {
            "HOME": folder,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_DATA_USAGE_DISABLED": "1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with mock.patch.dict(os.environ, settings):
            import ray

            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=0,
                resources={"TPU": 0},  # a TPU is also looked up in a metadata service
                object_store_memory=256 << 20,
                include_dashboard=False,
                _temp_dir=folder,
            )
            try:
                yield
            finally:
                ray.shutdown()
