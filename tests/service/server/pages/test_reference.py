"""The API reference at /docs, and its examples."""

import re
from urllib.parse import quote

from playwright.sync_api import expect

from .common import HTML_NAME, KEY, MIXTURE


def execute(page, route, example=None):
    """Presses Execute on an operation of the reference as it is filled in, and gives the server's response."""
    operation = page.locator(f".opblock[id$='-{route}']")
    operation.locator(".opblock-summary-control").click()
    if example:
        operation.locator(".opblock-section-request-body .examples-select select").select_option(label=example)
    with page.expect_response(lambda response: response.request.resource_type == "fetch") as sent:
        operation.get_by_role("button", name="Execute").click()
    assert sent.value.status == 200, sent.value.text()
    operation.locator(".opblock-summary-control").click()
    return sent.value.json()


def test_the_reference_renders_offline_and_adds_no_option_to_an_example(page, demo):
    page.goto(f"{demo.url}/docs")
    operations = sum(map(len, demo.http.get("/openapi.json").json()["paths"].values()))
    expect(page.locator(".opblock")).to_have_count(operations)
    assert execute(page, "run_activation", "with its derivative")["dx"][1] == 0.5
    assert execute(page, "run_variant")["module"].startswith("demo.")


def test_the_references_examples_fit_what_is_served_once_it_has_the_key(page, keyed):
    page.goto(f"{keyed.url}/docs")
    page.get_by_text("Run a resident module, or posted weights").click()
    expect(page.locator(".body-param__text")).to_have_value(re.compile("w_gate"))
    page.get_by_role("button", name="Authorize").click()
    page.locator(".auth-container input").fill(KEY)
    with page.expect_response("**/openapi.json"):
        page.get_by_label("Apply credentials").click()
    assert execute(page, "run_module", "mixture")["module"] == MIXTURE
    assert execute(page, "infer")["model_name"] == HTML_NAME


def test_every_example_body_runs_on_the_modules_that_are_served(keyed):
    paths = keyed.http.get("/openapi.json").json()["paths"]
    for path, operation in ((path, methods["post"]) for path, methods in paths.items() if "post" in methods):
        parameters = operation["parameters"]
        assert not any("default" in each["schema"] for each in parameters)  # which the page would send
        url = path.format(**{each["name"]: quote(values(each)[0]) for each in parameters if each["in"] == "path"})
        for body in values(operation["requestBody"]["content"]["application/json"]):
            assert keyed.http.post(url, json=body).status_code == 200, (url, body)


def values(described):
    return [each["value"] for each in described["examples"].values()]


def test_the_examples_name_no_module_to_a_caller_who_may_not_list_them(keyed, demo):
    for server, header, name in [(keyed, "authorization", MIXTURE), (demo, "host", "demo.geglu")]:
        assert name in server.http.get("/openapi.json").text
        assert name not in server.http.get("/openapi.json", headers={header: "site.test"}).text
