"""The real routers, in an environment of their own."""

from tests.support.programs import python_env
from tokengym import sdk


def router_python():
    return str(python_env("routers", "smg==1.9.0", "vllm-router==0.1.17"))


def router_config(backend, worker_urls, **more):
    return sdk.RouterConfig(backend=backend, worker_urls=list(worker_urls), python=router_python(), **more)
