"""A Ray on this machine that talks to no other."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this keeps Ray on loopback, and from looking for a route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or its workers would hardly run beside other tests.
    "RAY_worker_niceness": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


@contextmanager
def local_ray(cpus):
    with mock.patch.dict(os.environ, QUIET), tempfile.TemporaryDirectory() as home:
        import ray

        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # in case it was imported earlier
        # Even with its statistics off, Ray asks metadata addresses which cloud it is in, unless
        # this file tells it. It asks about TPUs only if it has some.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        with mock.patch.dict(os.environ, {"HOME": home, "USERPROFILE": home}):
            ray.init(
                "local",
                num_cpus=cpus,
                num_gpus=0,
                resources={"TPU": 0},
                include_dashboard=False,
                object_store_memory=400 * 2**20,
                _temp_dir=home,
            )
        try:
            yield ray
        finally:
            ray.shutdown()
