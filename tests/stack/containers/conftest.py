from tests.support.containers import podman, small_image  # noqa: F401
