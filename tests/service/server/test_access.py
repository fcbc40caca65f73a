"""With no key, a server on loopback rejects requests from web pages."""

import pytest

from support.server import assert_error, serving

GUARDED = [
    ("GET", "/modules"),
    ("HEAD", "/modules/wide"),
    ("POST", "/ffn?module=wide&hidden=true"),
    ("POST", "/ffn/swiglu/"),
    ("POST", "/activations/relu"),
    ("GET", "/v2/models/wide"),
    ("POST", "/v2/models/wide/infer"),
]
FOREIGN = [
    {"host": "site.test"},
    {"host": "site.test:8000"},
    {"host": "localhost.site.test"},
    {"host": "127.0.0.1.site.test"},
    {"host": "192.0.2.7"},
    {"host": "[::1"},
    {"origin": "https://site.test"},
    {"origin": "http://localhost@site.test"},
    {"origin": "null"},
]


@pytest.mark.parametrize("headers", FOREIGN, ids=str)
def test_a_foreign_host_or_origin_is_told_which_settings_allow_it(resident, headers):
    for method, path in GUARDED:
        assert resident.http.request(method, path, headers=headers, json={"x": [0] * 96}).status_code == 403, path
    assert_error(resident.http.get("/modules", headers=headers), 403, "GATEDFFN_API_KEY, or with --allow-anonymous")
    assert resident.http.get("/health/ready", headers=headers).status_code == 200


@pytest.mark.parametrize("name", ["localhost:9", "LOCALHOST", "127.0.0.2", "0.0.0.0:80", "[::1]:80", "app.localhost"])
def test_the_machines_own_names_pass(resident, name):
    assert resident.http.get("/modules", headers={"host": name, "origin": f"http://{name}"}).status_code == 200


@pytest.mark.parametrize(("flags", "key"), [(["--allow-anonymous"], None), ([], "sesame")], ids=["anonymous", "key"])
def test_a_key_or_allow_anonymous_lets_a_proxy_through(module_files, flags, key):
    with serving(module_files["plain"], *flags, key=key) as server:
        assert server.http.get("/modules", headers={"host": "site.test", "origin": "https://site.test"}).is_success
