"""What stands between a policy and its server: proxies, redirects, and a server that asks for a wait."""

import asyncio
import contextlib
import email.utils
import time

import aiohttp
import psutil
import pytest
import uvloop
from aiohttp import web

from tests.support.processes import free_port
from tests.support.scripted_engine import ScriptedEngine, VllmWire, assert_exact, serving, wordle_script
from tests.support.served import app_of, served
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk


def wire_of(script=("Bye.",), **options):
    return VllmWire(ScriptedEngine(hazard_tokenizer(), script), **options)


def policy_at(url, **options):
    return sdk.Policy.vllm(url, tokenizer=hazard_tokenizer(), thinking=False, **options)


def always(status, **headers):
    async def answer(_):
        return web.Response(status=status, headers=headers)

    app = web.Application()
    app.router.add_route("*", "/{rest:.*}", answer)
    return app


@contextlib.contextmanager
def proxy_to(target, monkeypatch):
    """Sets HTTP_PROXY to a relay that takes every request to `target`. Gives the requests that it saw."""
    seen = []

    async def relay(request):
        seen.append(request)
        async with (
            aiohttp.ClientSession() as client,
            client.request(request.method, target + request.path_qs, data=await request.read()) as reply,
        ):
            return web.Response(status=reply.status, body=await reply.read())

    app = web.Application()
    app.router.add_route("*", "/{rest:.*}", relay)
    with serving(app) as url:
        for name in "http_proxy", "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTP_PROXY", url.replace("//", "//me:s3cret@"))
        yield seen


@pytest.mark.parametrize("as_date", [False, True])
@pytest.mark.parametrize("route", ["/v1/models", "/v1/completions"])
def test_no_try_comes_sooner_than_the_server_asks(route, as_date):
    times = []

    @web.middleware
    async def busy_once(request, handler):
        times.extend([time.time()] * (request.path == route))
        if request.path == route and len(times) == 1:
            asked = email.utils.formatdate(time.time() + 2, usegmt=True) if as_date else "1"
            return web.Response(status=429, headers={"Retry-After": asked})
        return await handler(request)

    wire = wire_of()
    wire.app.middlewares.append(busy_once)
    with serving(wire.app) as url:
        assert sdk.rollout("wordle", policy_at(url))[0].stop_reason == "done"
    assert times[1] - times[0] >= 1


def test_a_wait_of_a_day_is_reported_and_not_sat_out():
    wire = wire_of(tamper=lambda _: web.Response(status=503, headers={"Retry-After": "86400"}))
    with serving(wire.app) as url:
        assert "asks for a wait of 86400 s" in sdk.rollout("wordle", policy_at(url))[0].error
    assert len(wire.requests) == 1


def test_a_redirect_is_reported_with_its_address_and_not_followed():
    elsewhere = f"http://127.0.0.1:{free_port()}/v2"
    with serving(always(308, Location=elsewhere.replace("//", "//me:s3cret@") + "?key=s3cret")) as url:
        with pytest.raises(sdk.EngineError, match=f"308: It redirects to {elsewhere}, "):
            sdk.rollout("wordle", policy_at(url))
        with pytest.raises(sdk.UsageError, match=f"308. It redirects to {elsewhere}, "):
            sdk.rollout(url, sdk.Policy.solver())


def test_an_engine_is_reached_through_the_proxy(monkeypatch):
    wire = wire_of(wordle_script())
    with serving(wire.app) as url, proxy_to(url, monkeypatch) as seen:
        policy = policy_at("http://engine.invalid:8000", api_key="sk-1")
        assert_exact(sdk.rollout("wordle", policy, [{"custom_target": "chump"}]), wire.engine.log)
    assert {tuple(map(r.headers.get, ["Host", "Authorization", "Proxy-Authorization"])) for r in seen} == {
        ("engine.invalid:8000", "Bearer sk-1", "Basic bWU6czNjcmV0")
    }


def test_a_resource_server_is_reached_through_the_proxy_and_loopback_is_not(monkeypatch):
    with served(app_of()) as url, proxy_to(url, monkeypatch) as seen:
        assert sdk.rollout(url, sdk.Policy.solver())[0].stop_reason == "done" and not seen
        assert sdk.rollout("http://env.invalid", sdk.Policy.solver())[0].stop_reason == "done" and seen


@pytest.mark.parametrize(
    ("url", "direct"),
    [("http://10.1.2.3", True), ("http://a.svc:80", True), ("http://[::1]:1", True), ("http://11.1.2.3", False)],
)
def test_no_proxy_takes_names_and_ranges(url, direct, monkeypatch):
    monkeypatch.setenv("http_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", ".svc, 10.0.0.0/8")
    assert ("proxy" not in sdk.http.shown(url)) == direct


def test_a_proxy_that_is_down_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://me:s3cret@127.0.0.1:{(port := free_port())}")
    with pytest.raises(sdk.EngineUnavailable, match=f"through the proxy 127.0.0.1:{port}") as caught:
        sdk.rollout("wordle", policy_at("http://engine.invalid"))
    assert "s3cret" not in str(caught.value)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_the_sockets_of_loops_that_are_closed_by_hand_do_not_pile_up(new_loop):
    with serving(wire_of().app) as url:
        port = int(url.rpartition(":")[2])
        loop = new_loop()
        loop.run_until_complete(sdk.arollout("wordle", policy_at(url)))
        assert "close" not in getattr(loop, "__dict__", {})
        loop.close()
        asyncio.run(sdk.arollout("wordle", policy_at(url)))
        assert [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port] == []
