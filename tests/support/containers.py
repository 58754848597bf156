"""Podman as the tests run it, and a small image that needs no registry."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.support.programs import Unavailable, in_turn

ENGINE = os.environ.get("TOKENGYM_CONTAINER_ENGINE", "podman")
SMALL_IMAGE = "localhost/tokengym-test-small:2"
# crun refuses cgroups in hybrid mode, and Podman's default ulimits can be above a small machine's hard limits.
SETTINGS = '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]\n[engine]\nruntime = "runc"\n'


def engine(*words, **options):
    return subprocess.run([ENGINE, *words], capture_output=True, check=True, **options).stdout.decode()


@contextlib.contextmanager
def configured():
    """Set the variables that choose the engine. TOKENGYM_CONTAINER_ENGINE=docker runs the same tests on Docker."""
    if not shutil.which(ENGINE):
        raise Unavailable("Containers need the packages podman, runc and busybox-static.")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        (path := Path(folder, "containers.conf")).write_text(SETTINGS)
        patch.setenv("CONTAINERS_CONF", os.environ.get("CONTAINERS_CONF", str(path)))
        patch.setenv("TOKENGYM_CONTAINER_ENGINE", ENGINE)
        yield


@in_turn("small-image")
def make_small_image():
    """Import an image of this machine's bash and busybox. It has no Python, and has the users root and guest."""
    if engine("images", "--quiet", SMALL_IMAGE):
        return SMALL_IMAGE
    if not (busybox := shutil.which("busybox")):
        raise Unavailable("The test image needs the package busybox-static.")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for name in "bin", "etc", "tmp", "root", "home/guest":
            (root / name).mkdir(parents=True)
        root.chmod(0o755)
        (root / "tmp").chmod(0o1777)
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\nguest:x:1000:1000::/home/guest:/bin/bash\n")
        (root / "etc/group").write_text("root:x:0:\nguest:x:1000:\n")
        for program in shutil.which("bash"), busybox:
            shutil.copy(program, root / "bin")
            for library in re.findall(r"/\S+", subprocess.run(["ldd", program], capture_output=True, text=True).stdout):
                (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(library, root / library[1:])
        for name in subprocess.check_output([busybox, "--list"], text=True).split():
            if not (root / "bin" / name).exists():
                (root / "bin" / name).symlink_to("busybox")
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            archive.add(root, ".")
    engine(
        "import",
        "-c",
        "ENV PATH=/usr/bin:/bin",
        "-c",
        "LABEL tokengym-test=1",
        "-",
        SMALL_IMAGE,
        input=packed.getvalue(),
    )
    return SMALL_IMAGE


def leftovers():
    """Return the names of the containers that tokengym has started and that still exist."""
    return set(engine("ps", "--all", "--filter", "label=tokengym", "--format", "{{.Names}}").split())


@pytest.fixture(scope="session")
def podman():
    with configured():
        yield


@pytest.fixture(scope="session")
def small_image(podman):
    return make_small_image()
