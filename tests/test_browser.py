"""ComfyUI's real page in headless Chromium, in both renderers."""

import itertools
import json
import os
import re
import uuid

import pytest
import torch
from browser import NO_CHROMIUM, RENDERERS, ComfyPage, chromium, find_chromium
from playwright.sync_api import expect

from attention_pilot.report.wording import verdict

pytestmark = pytest.mark.xdist_group("server")
expect.set_options(timeout=60_000)
#: For what does not depend on how nodes are drawn.
one_renderer = pytest.mark.parametrize("shared_tab", RENDERERS[:1], indirect=True)
#: A new one for each sampler, which ComfyUI would otherwise take from its cache.
SEEDS = itertools.count(100)
NO_RUN = "After a run, this shows"
HTML = '<img src=x onerror="window.ran=1"><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_CHROMIUM)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module", params=RENDERERS)
def shared_tab(request, browser, server):
    """Loading the page is slow, so the tests of one renderer share a tab."""
    tab = ComfyPage(browser, server, request.param, viewport={"width": 1280, "height": 800})
    yield tab
    tab.page.context.close()


@pytest.fixture
def tab(shared_tab):
    """An empty workflow. The test fails if one of our scripts logs or throws an error."""
    tab = shared_tab
    tab.clear()
    tab.dismiss_toasts()
    tab.page.evaluate("app.extensionManager.sidebarTab.activeSidebarTabId = null")
    yield tab
    errors, tab.errors = tab.errors, []
    assert not errors


def add_wan(tab):
    return tab.add("WeightlessWan", 450, 650)


def add_sampler(tab, wan, model):
    """Off the screen, where drawing them costs nothing."""
    links = {"positive": (wan, 1), "negative": (wan, 1), "latent_image": (wan, 2)}
    sampler = tab.add(
        "KSampler", 1500, 150, model=(model, 0), seed=next(SEEDS), control_after_generate="fixed",
        steps=3, cfg=1, **links,
    )  # fmt: skip
    tab.add("PreviewAny", 1900, 150, source=(sampler, 0))
    return sampler


def add_pilot(tab, wan, x=450, **inputs):
    return tab.add("AttentionPilot", x, 150, model=(wan, 0), **inputs)


def fact(parent, name):
    return parent.locator(f"dt:text-is('{name}') + dd").first


def last_run(tab):
    return tab.server.request("/attention_pilot/runs")[-1]


def headline(parent):
    return parent.locator(".ap-run .ap-verdict").first


def ticks(parent):
    return parent.locator(".pi-check-circle")


def command(tab, name):
    tab.page.evaluate("name => void app.extensionManager.command.execute(name)", name)


def checkpoint(tab):
    """As after a click. Newer front ends fold a change into the last checkpoint within 50 ms."""
    tab.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")
    tab.page.wait_for_timeout(100)


def into_subgraph(tab, *nodes):
    """The id and the type of the node that then holds them."""
    return tab.page.evaluate(
        """ids => {
            const moved = new Set(ids.map(id => app.graph.getNodeById(id)));
            const { node } = app.graph.convertToSubgraph(moved);
            return [String(node.id), node.type];
        }""",
        nodes,
    )


def box_inside(tab, host):
    inner = tab.page.evaluate(
        """id => {
            const host = app.rootGraph.getNodeById(id);
            app.canvas.openSubgraph(host.subgraph, host);
            return String(host.subgraph.nodes.find(node => node.type === "AttentionPilot").id);
        }""",
        host,
    )
    return tab.status(inner)


def number_in(text):
    return float(re.search(r"\d[\d.]*(e-\d+)?", text)[0])


def choose_backend(tab, node, backend):
    """With the mouse, since the renderers tell a node of a change in different ways."""
    page = tab.page
    if tab.renderer == "vue":
        page.locator(f"[data-node-id='{node}']").get_by_role("combobox", name="backend").click()
        page.get_by_role("option", name=backend, exact=True).click()
    else:
        where = """id => {
            const node = app.graph.getNodeById(id), widget = node.widgets[0];
            return app.canvasPosToClientPos([node.pos[0] + 180, node.pos[1] + widget.y + 10]);
        }"""
        page.mouse.click(*page.evaluate(where, node))
        page.locator(".litemenu-entry", has_text=backend).click()


def test_a_missing_backend_from_the_dropdown_to_the_saved_workflow(tab):
    page, wan = tab.page, add_wan(tab)
    pilot = add_pilot(tab, wan)
    sampler = add_sampler(tab, wan, pilot)
    status = tab.status(pilot)
    has_gpu = torch.cuda.is_available()
    expect(status).to_contain_text("Auto times the" if has_gpu else "Auto: only PyTorch")
    expect(ticks(status)).to_have_count(int(has_gpu))
    assert page.locator(".lg-node .ap-status").count() == (tab.renderer == "vue")

    choose_backend(tab, pilot, "Sparge")
    instead = "Triton-sparse" if has_gpu else "PyTorch"
    expect(status).to_contain_text(f"Sparge: not installed. {instead} runs instead.")
    expect(status).to_contain_text(NO_RUN)
    before = page.evaluate("app.graph.serialize()")

    tab.run()
    toast = tab.toasts("fell back from Sparge")
    expect(toast).to_contain_text("Sparge: not installed")
    expect(status.locator(".ap-run")).to_contain_text("Sparge: not installed.")
    tab.dismiss_toasts()
    expect(toast).to_have_count(0)

    # The node is now cached, and still hears of the run. The toast is not repeated.
    tab.set(sampler, seed=next(SEEDS))
    status.locator(".ap-run").evaluate("view => view.dataset.old = 1")
    cached = dict(tab.run()["status"]["messages"])["execution_cached"]["nodes"]
    assert pilot in cached and sampler not in cached
    expect(status.locator(".ap-run:not([data-old])")).to_be_visible()
    assert toast.count() == 0

    status.get_by_role("button", name="See the fix").click()
    row = page.locator(".ap-panel [data-backend=Sparge]")
    expect(row.get_by_role("link")).to_have_attribute("href", re.compile("thu-ml/SpargeAttn"))
    row.get_by_role("button", name="Copy command").click()
    expect(row.get_by_role("button", name="Copied")).to_be_visible()
    assert re.search(r"python.* .*install\.py['\"]? --add WHEEL_OR_FOLDER$", tab.clipboard())

    name = f"saved in {tab.renderer}"
    command(tab, "Comfy.SaveWorkflowAs")
    page.get_by_role("dialog").get_by_role("textbox").fill(name)
    with page.expect_response(lambda r: "userdata" in r.url and r.request.method == "POST"):
        page.keyboard.press("Enter")
    saved = tab.server.request(f"/userdata/workflows%2F{name.replace(' ', '%20')}.json")
    node, unrun = (next(n for n in w["nodes"] if str(n["id"]) == pilot) for w in (saved, before))
    assert node["widgets_values"] == ["Sparge", "balanced", 0, 0.2, 1, "", 12288, False, False]
    assert node["size"] == unrun["size"] and "attention_pilot_status" not in json.dumps(saved)
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    assert "attention_pilot_status" not in prompt[pilot]["inputs"]

    tab.reload()
    tab.load(saved)
    status = tab.status(pilot)
    expect(status).to_contain_text(f"Sparge: not installed. {instead} runs instead.")
    expect(status.locator(".ap-run")).to_contain_text("Sparge: not installed.")
    assert toast.count() == 0


def test_two_models_show_their_own_runs_and_the_panel_draws_them(tab):
    page, wan = tab.page, add_wan(tab)
    dense = add_pilot(tab, wan, backend="PyTorch", quality="exact")
    sparse = add_pilot(tab, wan, 850, backend="PyTorch", density=0.2, min_tokens=1024)
    add_sampler(tab, wan, dense)
    add_sampler(tab, wan, sparse)
    seen = len(tab.server.log())
    tab.run()
    runs = {run["node"]: run["report"] for run in tab.server.request("/attention_pilot/runs")}
    report, status = runs[sparse], tab.status(sparse)
    expect(status).to_contain_text("density 0.2 switches off the 5% ceiling of balanced")
    expect(tab.status(dense)).to_contain_text("WAN21_T2V")
    expect(tab.status(dense)).not_to_contain_text("density")
    first, _, *lines = status.locator(".ap-box > :first-child > p").all_inner_texts()
    console = "\n  ".join([f"Attention Pilot #{sparse} on WAN21_T2V: {first}", *lines])
    assert console in tab.server.log()[seen:]
    assert tab.toasts("Attention Pilot").count() == 0

    tab.set(dense, quality="high")
    expect(tab.status(dense)).to_contain_text("with other settings")
    expect(status).not_to_contain_text("with other settings")

    status.get_by_role("button", name="Details").click()
    panel = page.locator(".ap-panel")
    expect(fact(panel, "Asked for")).to_have_text("PyTorch, balanced, density 0.2")
    expect(headline(panel)).to_have_text(report["verdict"]["headline"])
    expect(fact(panel, "torch")).to_have_text(torch.__version__)
    cell = min((c for c in report["cells"] if c["density"]), key=lambda c: c["density"])
    layers = 1 + max(each["layer"] for each in report["cells"])
    for field in ("density", "error"):
        canvas = panel.locator(f".ap-{field} canvas")
        box = canvas.bounding_box()
        x, y = (cell["layer"] + 0.5) / layers, (cell["step"] + 0.5) / report["steps"]
        canvas.hover(position={"x": x * box["width"], "y": y * box["height"]})
        place, value = panel.locator(f".ap-{field} .ap-reading").inner_text().split(":")
        assert place == f"Step {cell['step'] + 1}, layer {cell['layer']}"
        assert number_in(value) == pytest.approx(100 * cell[field], rel=0.05)
        pixel = "(c, [x, y]) => [...c.getContext('2d').getImageData(x, y, 1, 1).data]"
        assert canvas.evaluate(pixel, [cell["layer"], cell["step"]])[3] == 255

    labels = panel.locator(".ap-report option").all_inner_texts()
    assert len(set(labels)) == len(labels)
    for node, other in ((dense, sparse), (sparse, dense)):
        tab.status(node).get_by_role("button", name="Details").click()
        expect(panel.locator(".ap-report option:checked")).to_contain_text(f"#{node} ")
        with page.expect_response("**/attention_pilot/ticket"):
            panel.get_by_role("button", name=re.compile("Copy report|Copied")).click()
        tab.server.wait_for(lambda node=node: f'Pilot #{node}"' in tab.clipboard(), 30)
        assert f'Pilot #{other}"' not in tab.clipboard()

    # Another workflow, whose node has the same id, has not run.
    tab.clear()
    assert add_pilot(tab, add_wan(tab)) == dense
    expect(tab.status(dense)).to_contain_text(NO_RUN)


@one_renderer
def test_like_runs_of_one_second_are_told_apart_in_the_list(tab):
    wan = add_wan(tab)
    pilot = add_pilot(tab, wan, backend="PyTorch", quality="exact")
    add_sampler(tab, wan, pilot)
    tab.run()
    expect(tab.status(pilot)).to_contain_text("WAN21_T2V")
    expect(tab.panel().locator(".ap-report select")).to_be_visible()
    second, first = tab.page.evaluate("""async () => {
        const { store } = await import("/extensions/attention-pilot/store.js");
        const { refreshPanel } = await import("/extensions/attention-pilot/panel.js");
        const { runs } = store;
        store.runs = [1000.1, 1000.9].map((ended) => ({ ...runs.at(-1), ended }));
        refreshPanel();
        store.runs = runs;
        return [...document.querySelectorAll(".ap-report option")].map((each) => each.text);
    }""")
    assert second == f"{first} (2)"


def test_a_run_stays_with_its_node(tab):
    page, wan = tab.page, add_wan(tab)
    pilot = add_pilot(tab, wan, backend="PyTorch", quality="exact")
    add_sampler(tab, wan, pilot)
    tab.run()
    run = last_run(tab)
    told = run["report"]["verdict"]["headline"]
    expect(headline(tab.status(pilot))).to_have_text(told)

    checkpoint(tab)
    first = page.evaluate("app.graph.serialize()")
    command(tab, "Comfy.DuplicateWorkflow")
    page.wait_for_function(
        "id => app.graph.id !== id && app.graph.nodes.length", arg=run["workflow"]
    )
    expect(tab.status(pilot)).to_contain_text("before this copy was made")
    expect(headline(tab.status(pilot))).to_have_text(told)

    # A later run of that copy is nothing to a second copy of the first workflow.
    copy = page.evaluate("app.graph.id")
    other = run | {"workflow": copy, "job": "later", "ended": run["ended"] + 0.001, "dropped": []}
    other["report"] = run["report"] | {"subject": {"node": "", "model": "the copy's model"}}
    page.evaluate("run => app.api.dispatchCustomEvent('attention_pilot.run', run)", other)
    expect(tab.status(pilot)).to_contain_text("the copy's model")
    tab.set(pilot, quality="high")
    checkpoint(tab)
    tab.load(first | {"id": str(uuid.uuid4())})
    expect(tab.status(pilot)).to_contain_text("WAN21_T2V")

    # The same workflow, in which a new node has the id of the one that ran.
    for node in first["nodes"]:
        node["properties"].pop("attention_pilot_key", None)
    tab.load(first)
    expect(tab.status(pilot)).to_contain_text(NO_RUN)
    tab.run()
    expect(tab.status(pilot)).to_contain_text(", cached")
    expect(headline(tab.status(pilot))).to_have_text(told)


def test_a_run_is_current_only_while_all_that_leads_to_the_node_is_as_it_was(tab):
    page, wan = tab.page, add_wan(tab)
    share = tab.add("PrimitiveFloat", 100, 150, value=0.5)
    pilot = add_pilot(tab, wan, backend="PyTorch", quality="exact", sparse_start=(share, 0))
    pattern = tab.add("AttentionPilotSparge", 1500, 650)
    add_sampler(tab, wan, pilot)
    tab.run()

    def check(status, is_current):
        checkpoint(tab)
        expect(status.locator(".ap-run")).to_have_count(1)
        expect(status.locator(".ap-run:first-child")).to_have_count(int(is_current))

    status = tab.status(pilot)
    check(status, True)
    for value in (0.6, 0.5):
        tab.set(share, value=value)
        check(status, value == 0.5)
    tab.set(pilot, pattern=(pattern, 0))
    check(status, False)
    page.evaluate("id => app.graph.getNodeById(id).disconnectOutput(0)", pattern)
    check(status, True)

    page.evaluate("id => app.canvas.select(app.graph.getNodeById(id))", pilot)
    command(tab, "Comfy.Canvas.ToggleSelectedNodes.Bypass")
    check(status, False)
    expect(status).to_contain_text("This node is bypassed")
    assert ticks(status).count() == 0
    command(tab, "Comfy.Canvas.ToggleSelectedNodes.Bypass")
    check(box_inside(tab, into_subgraph(tab, pilot)[0]), True)


def test_what_never_applied_gets_a_warning_and_no_tick(tab):
    wan = add_wan(tab)
    earlier = add_pilot(tab, wan, backend="PyTorch")
    later = add_pilot(tab, earlier, 850, backend="PyTorch", density=0.1, min_tokens=50_000)
    add_sampler(tab, wan, later)
    expect(ticks(tab.status(earlier))).to_have_count(1)
    tab.run()
    expect(tab.status(earlier)).to_contain_text(
        f"Attention Pilot #{later} comes later and replaces"
    )
    expect(headline(tab.status(later))).to_have_text(
        re.compile(r"^Nothing gained from density 0.1: .* starts at 50,000 \(min_tokens\)\.$")
    )
    for status in map(tab.status, (earlier, later)):
        expect(headline(status).locator(".pi-exclamation-triangle")).to_be_visible()
        assert ticks(status).count() == 0 and "faster" not in status.inner_text()


def test_bad_values_are_shown_in_the_box_and_refused(tab):
    page, wan = tab.page, add_wan(tab)
    pilot = add_pilot(tab, wan, backend="PyTorch", sparse_start=0.9, sparse_end=0.5)
    add_sampler(tab, wan, pilot)
    status = tab.status(pilot)
    expect(status).to_contain_text("sparse_start (0.9) is after sparse_end (0.5).")
    tab.set(pilot, sparse_end=1)
    expect(ticks(status)).to_have_count(1)
    tab.set(pilot, dense_layers="<b>a</b>,b")
    expect(status).to_contain_text("dense_layers: '<b>a</b>' is neither a layer number")
    assert ticks(status).count() == 0
    with pytest.raises(RuntimeError, match=r"refused the workflow.*neither a layer number"):
        tab.queue()
    blamed = "id => app.lastNodeErrors?.[id].errors.map(each => each.extra_info.input_name)"
    assert page.wait_for_function(blamed, arg=pilot).json_value() == ["dense_layers"]

    tab.set(pilot, dense_layers=(tab.add("PrimitiveString", 100, 150, value="first"), 0))
    expect(ticks(status)).to_have_count(1)
    tab.queue()
    expect(status).to_contain_text("The last job stopped here: dense_layers: 'first' is neither")

    kind, error = tab.finish()["status"]["messages"][-1]
    tab.clear()
    assert add_pilot(tab, add_wan(tab), backend="PyTorch") == pilot
    page.evaluate("([kind, error]) => app.api.dispatchCustomEvent(kind, error)", [kind, error])
    checkpoint(tab)
    expect(tab.status(pilot)).to_contain_text("is ready")


def test_a_warning_can_be_read_in_both_themes(tab):
    status = tab.status(tab.add("AttentionPilot", 450, 150, backend="Sparge"))
    expect(status).to_contain_text("See the fix")
    lowest_contrast = """frame => {
        const pen = new OffscreenCanvas(1, 1).getContext("2d");
        const luminance = (selector, property) => {
            pen.fillStyle = getComputedStyle(frame.querySelector(selector))[property];
            pen.fillRect(0, 0, 1, 1);
            const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(x => (x / 255) ** 2.2);
            return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
        };
        const ground = luminance(".ap-box", "backgroundColor");
        const ratios = [".ap-warn", ".ap-link"].map(each => luminance(each, "color") / ground);
        return [ground > 0.5, Math.min(...ratios.map(x => Math.max(x, 1 / x)))];
    }"""
    for theme in ("light", "dark"):
        tab.page.evaluate("id => app.extensionManager.setting.set('Comfy.ColorPalette', id)", theme)
        is_light = theme == "light"
        tab.server.wait_for(lambda x=is_light: status.evaluate(lowest_contrast)[0] == x, 30)
        assert status.evaluate(lowest_contrast)[1] >= 4.5, theme


@one_renderer
def test_the_search_ranks_the_node_among_the_first_five(tab):
    page, ranks = tab.page, {}
    results = page.get_by_test_id("result-item")

    def search(text):
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.insert_text(text)

    command(tab, "Workspace.SearchBox.Toggle")
    try:
        expect(results.first).to_be_visible()
        for query in ("sage", "sage attention", "sparge", "flash attention", "sparse attention"):
            search("zzzz")
            expect(results).to_have_count(0)
            search(query)
            expect(results.first).to_be_visible()
            texts = enumerate(results.all_inner_texts(), 1)
            ranks[query] = next((n for n, text in texts if "Pilot (Sage" in text), 99)
    finally:
        page.keyboard.press("Escape")
    print(ranks)
    assert max(ranks.values()) <= 5, ranks


@one_renderer
def test_the_box_suits_a_node_with_fewer_inputs(tab):
    node = tab.page.evaluate(
        """() => {
            const node = LiteGraph.createNode("AttentionPilot");
            node.widgets = node.widgets.filter(({ name }) => /backend|quality|status/.test(name));
            node.pos = [450, 150];
            app.graph.add(node);
            return String(node.id);
        }"""
    )
    tab.set(node, backend="PyTorch")
    expect(tab.status(node)).to_contain_text("is ready")


def test_the_box_follows_undo_and_a_linked_backend(tab):
    pilot = tab.add("AttentionPilot", 450, 150, backend="Sage")
    checkpoint(tab)
    tab.set(pilot, backend="PyTorch")
    checkpoint(tab)
    box = tab.page.locator(".ap-status:visible")
    expect(box).to_contain_text("is ready")
    tab.page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    expect(box).to_contain_text("Sage: not installed")
    tab.set(pilot, backend=(tab.add("PrimitiveNode", 100, 150), 0))
    expect(box).to_contain_text("The backend comes from a link")


def test_a_node_in_a_subgraph_that_is_used_twice_shows_both_runs(tab):
    wan = add_wan(tab)
    pilot = add_pilot(tab, wan, backend="PyTorch", quality="exact")
    add_sampler(tab, wan, pilot)
    host, kind = into_subgraph(tab, pilot)
    twin = tab.add(kind, 850, 150, model=(wan, 0))
    add_sampler(tab, wan, twin)
    unused = add_pilot(tab, wan, 60)
    tab.run()
    expect(tab.status(unused)).to_contain_text(NO_RUN)
    heads = box_inside(tab, host).locator(".ap-run .ap-head")
    expect(heads).to_contain_text([f"in #{host},", f"in #{twin},"])


def test_the_benchmark_shows_its_progress_chart_and_table(tab):
    page, wan = tab.page, add_wan(tab)
    node = tab.add(
        "AttentionPilotBenchmark", 450, 100, model=(wan, 0), positive=(wan, 1), negative=(wan, 1),
        latent_image=(wan, 2), steps=2, cfg=1, warm_up_steps=0, settings="PyTorch exact",
        seed=next(SEEDS),
    )  # fmt: skip
    table = tab.add("PreviewAny", 900, 150, source=(node, 1))
    latents = tab.add("PreviewAny", 1500, 150, source=(node, 2))
    page.evaluate(
        """() => {
            window.progress = [];
            app.api.addEventListener("progress", ({ detail }) => progress.push(detail));
        }"""
    )
    with page.expect_response(lambda response: "/view?" in response.url) as chart:
        outputs = tab.run()["outputs"]
    assert chart.value.headers["content-type"] == "image/png"
    assert outputs[node]["images"][0]["filename"] in chart.value.url
    names = re.findall(r"^\|  \d \|.* \| (.+)$", outputs[table]["text"][0], re.MULTILINE)
    assert names == ["Stock ComfyUI", "Another exact kernel", "PyTorch exact"]
    assert len(outputs[latents]["text"]) == 3
    page.wait_for_function("id => progress.some(p => p.node === id && p.value === 6)", arg=node)


def test_html_in_an_import_error_stays_text(tab, install):
    page, wan = tab.page, add_wan(tab)
    message = f"{HTML} {tab.renderer}"
    install("flash_attn", f"raise ImportError({message!r})")
    pilot = add_pilot(tab, wan, backend="Flash")
    add_sampler(tab, wan, pilot)
    status = tab.status(pilot)
    tab.server.request("/attention_pilot/check", {"backends": ["Flash 2", "Flash 4"]})
    expect(status).to_contain_text("Flash: installed but broken.")
    tab.run()
    expect(tab.toasts("Attention Pilot")).to_contain_text(message)
    expect(status.locator(".ap-run")).to_contain_text(message)
    status.get_by_role("button", name="See the fix").click()
    row = page.locator(".ap-panel [data-backend='Flash 2']")
    expect(row.locator(".ap-detail")).to_have_text(f"ImportError: {message}")
    row.get_by_text("The whole error").click()
    expect(row.locator("pre")).to_contain_text(message)
    assert page.locator("img[src=x]").count() == 0 and page.evaluate("window.ran") is None


@one_renderer
def test_the_panel_checks_again_and_copies_a_report(tab, install):
    panel = tab.panel()
    row, again = panel.locator("[data-backend='Flash 2']"), panel.get_by_text("Check again")
    expect(row).to_contain_text("not installed")
    expect(panel).not_to_contain_text("not tested yet")
    install("flash_attn", "raise ImportError('made for another torch')")
    again.click()
    expect(again).to_be_disabled()
    expect(row).to_contain_text("installed but broken")
    expect(again).to_be_enabled()
    panel.get_by_role("button", name="Copy report").click()
    expect(panel.get_by_role("button", name="Copied")).to_be_visible()
    assert "ImportError: made for another torch" in tab.clipboard()


@one_renderer
def test_a_gain_a_broken_ceiling_and_a_run_without_figures_are_drawn(tab):
    """A real run cannot be made to give these on demand, so its report is edited and sent again."""
    wan = add_wan(tab)
    pilot = add_pilot(tab, wan, backend="PyTorch", density=0.3, min_tokens=1024)
    add_sampler(tab, wan, pilot)
    tab.run()
    run, status = last_run(tab), tab.status(pilot)

    def send(**changes):
        run["ended"] += 0.001
        report = run["report"] | changes
        edited = run | {"report": report | {"verdict": verdict(report)}, "dropped": []}
        tab.page.evaluate("run => app.api.dispatchCustomEvent('attention_pilot.run', run)", edited)

    gain = {"model_seconds": 95, "saved_seconds": 38, "measuring_seconds": 0, "step_speedup": 1.4}
    notices = [{"tone": "neutral", "text": HTML}]
    send(time=run["report"]["time"] | gain, ceiling=1e-3, events=[HTML], notices=notices)
    expect(status).to_contain_text("run 2 of 2")
    expect(headline(status)).to_have_text("1.4x faster, 38 s saved.")
    expect(ticks(headline(status))).to_have_count(1)
    expect(status).to_contain_text(HTML)
    scale, job = tab.panel().locator(".ap-error .ap-scale"), tab.panel().locator(".ap-job")
    expect(scale).to_contain_text("over")
    send(ceiling=10, early_ceiling=1e-3, early_steps=[])
    expect(scale).not_to_contain_text("over")
    send(ceiling=10, early_ceiling=1e-3, early_steps=run["report"]["sparse_steps"])
    expect(scale).to_contain_text("over")
    # Setup alone makes neither a run nor its job slower.
    send(time=run["report"]["time"] | gain | {"measuring_seconds": 500})
    expect(headline(status)).to_contain_text("Nothing gained yet.")
    expect(job).to_contain_text("nothing gained yet")
    send(time=run["report"]["time"] | gain)
    tab.set(pilot, density=0.4)
    expect(ticks(headline(status))).to_have_count(0)

    nameless = {"node": "Attention Pilot", "model": None}
    send(finished=False, time=None, error=None, density=None, cells=[], calls=[], subject=nameless)
    expect(headline(status)).to_have_text("Stopped early.")
    expect(tab.panel().locator("canvas")).to_have_count(0)
    expect(tab.panel().locator(".ap-report")).not_to_contain_text("null")


@one_renderer
def test_an_error_in_our_scripts_is_noticed(tab):
    """Without this, "no console error" could hold because the harness sees none."""
    with tab.page.expect_console_message(lambda message: "TypeError" in message.text):
        tab.page.evaluate("app.api.dispatchCustomEvent('attention_pilot.run', null)")
    assert tab.errors
    tab.errors.clear()
