"""FewStep Compare shows the text of the run in view, in the real front end."""

import json
import uuid

import pytest
from browser import front_end, run, type_in
from harness import ROOT
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


@pytest.fixture(params=[False, True], ids=["canvas", "nodes_2"])
def page(request, server):
    with front_end(server, request.param) as opened:
        yield opened


def test_its_text_survives_a_change_of_tab_and_the_cache_but_not_a_failure(page, server):
    def open_template(name):
        workflow = json.loads((ROOT / "workflows/demo_compare.json").read_text()) | {"id": str(uuid.uuid4())}
        page.evaluate("([workflow, name]) => app.loadGraphData(workflow, true, true, name)", [workflow, name])
        type_in(page, "FewStepCompare", count=2, teacher_steps=4, steps=2)

    ranking = page.locator(".fewstep-ranking:visible")
    open_template("first")
    server.wait(run(page))
    expect(ranking).to_contain_text("1. ")
    text = ranking.text_content()
    open_template("second")
    expect(ranking).to_have_text("")
    page.locator(".workflow-tab", has_text="first").click()
    expect(ranking).to_have_text(text)
    page.locator(".workflow-tab", has_text="second").click()
    expect(ranking).to_have_text("")
    # The speeds would differ if this were not from the cache.
    server.wait(run(page))
    expect(ranking).to_have_text(text)
    type_in(page, "FewStepCompare", prompts="a word that the demo lacks")
    run(page)
    expect(ranking).to_have_text("")
