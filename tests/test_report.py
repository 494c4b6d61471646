import pandas as pd

import noisyrep


def opened(browser, run, width=1200):
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(run.report.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [run.report.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def test_the_report_shows_the_run(browser, photos, encoder, tmp_path):
    run = noisyrep.fit(photos, tmp_path / "run", encoder=encoder)
    page = opened(browser, run)
    assert page.inner_text("#noise-rate") == f"{run.summary['noise_rate']:.1%}"
    assert page.locator(".heat tr", has=page.locator("[scope=row][title=red]")).locator(
        "td"
    ).all_inner_texts() == ["", "20", "80"]
    advice = run.summary["advice"]
    assert (
        page.inner_text("#advice pre") == advice["command"] == "noisyrep fit DATA --out RUN --encoder ENCODER"
    )
    assert "About 20% of the 90 labels" in page.inner_text("#advice") and advice["path"] == "frozen"
    assert page.locator("#noisiest tr").count() == 4
    pictures = page.evaluate("[...document.images].map(image => [image.alt, image.naturalWidth])")
    assert pictures == [[name, 24] for name in run.labels.id[:18]]


def test_names_stay_text_on_a_narrow_screen(browser, blobs, tmp_path):
    names = {
        "007": "<script>document.title='x'</script>",
        "NA": '"><img src=x>',
        "None": "=SUM(A1)" + "x" * 90,
    }
    table = pd.DataFrame(blobs[0], columns=[f"<b>{i}" for i in range(5)]).assign(
        label=pd.Series(blobs[2]).map(names)
    )
    run = noisyrep.fit(table, tmp_path / "run")
    page = opened(browser, run, width=360)
    assert page.locator("script, img, dt b").count() == 0
    assert (
        set(page.locator(".given").all_text_contents()) == set(names.values()) == set(run.labels.given_label)
    )
