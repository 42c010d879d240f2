//! The status page, as JSON and in a real browser.

use serde_json::Value;

use crate::support::{browser::Browser, *};

const MARKUP: &str = r#"<img src="x" onerror="document.title = 'broken'"></td>"#;

#[derive(Controller)]
struct Shop {
    shelves: Cache<Shelf>,
    pages: Owned<ConfigMap>,
    status: StatusWriter<Widget>,
}

#[hooks]
impl Shop {
    #[reconcile(backoff = "10m")]
    async fn stock(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        if widget.spec.value.starts_with('<') {
            return Err(format!("cannot stock {}", widget.spec.value).into());
        }
        let shelf = self.shelves.get(cx, "top")?.map(|shelf| shelf.spec.value.clone()).unwrap_or_default();
        self.pages.apply(cx, widget, config_map(&widget.name_any(), &[("shelf", &shelf)])).await?;
        Ok(self.status.set(cx, widget, WidgetStatus::seen("stocked")).await?)
    }

    #[reconcile_all(group_by = |widget: &Widget| Some(widget.spec.value.clone()))]
    async fn count(&self, _: &Cx, group: &Group<Widget, String>) -> Result<()> {
        if group.key().starts_with('<') { Err(Error::permanent("no such aisle")) } else { Ok(()) }
    }
}

/// Starts an operator, and waits until the Widget `good` has run twice and the Widget `bad` is failing in both queues.
async fn shop(site: &Site) -> Replica {
    site.widget("good", "apples").await;
    site.widget("bad", MARKUP).await;
    let shop = site.run(serving(site.operator::<Shop>())).await;
    site.shows("good", "stocked").await;
    site.put(Shelf::with("top", "full")).await;
    let is_done = |status: Value| {
        status["failing"][1].is_object() && status["recent"].to_string().contains("change to Shelf top")
    };
    until("it has come to rest", async || is_done(status_json(&shop, "/status.json").await)).await;
    shop
}

#[tokio::test]
async fn it_tells_who_leads_what_fails_and_what_woke_each_run_and_what_that_read_and_wrote() {
    let site = Site::new().await;
    let shop = shop(&site).await;
    let status = status_json(&shop, "/status.json").await;
    assert_eq!(
        (&status["phase"], &status["lock"]["holder"]),
        (&json!("reconciling"), &json!(site.holder("test").await))
    );
    let widgets = status["caches"]
        .as_array()
        .unwrap()
        .iter()
        .find(|cache| cache["name"] == "widgets.test.example.com")
        .unwrap();
    assert_eq!(
        json!([
            widgets["state"],
            widgets["objects"],
            status["queues"][1]["failing"],
            status["queues"][1]["waiting"]
        ]),
        json!(["watching", 2, 1, 1])
    );
    let [stalled, retried] = [&status["failing"][0], &status["failing"][1]];
    assert_eq!(
        json!([stalled["nextRun"], retried["key"]["title"], retried["failures"]]),
        json!([null, "Widget default/bad", 1])
    );
    assert!(
        retried["nextRun"].as_str() > status["now"].as_str()
            && retried["error"].as_str().unwrap().ends_with(MARKUP)
    );

    let key = &status_json(&shop, "/keys.json?search=ault/go").await["keys"][0];
    assert_eq!(
        *key,
        json!({"controller": "shop", "queue": 1, "namespace": "default", "name": "good", "title": "Widget default/good"})
    );
    let story = status_json(&shop, "/runs.json?controller=shop&queue=1&namespace=default&name=good").await;
    let read = ["Shelf top", "ConfigMap default/good"];
    let summary = |run: &Value| {
        json!([
            run["cause"],
            run["result"],
            run["read"]["lines"],
            run["wrote"]["lines"],
            run["skipped"]["lines"]
        ])
    };
    let expected = json!([
        ["change to Shelf top", "succeeded", read, ["apply ConfigMap default/good"], ["Widget default/good"]],
        [
            "first pass",
            "succeeded",
            read,
            ["apply ConfigMap default/good", "set the status of Widget default/good"],
            []
        ],
    ]);
    assert_eq!(Value::from_iter(story["runs"].as_array().unwrap().iter().map(summary)), expected);
    assert_eq!(story["wokenBy"], json!(["ConfigMap default/good", "Shelf top"]));
    assert_eq!(
        site.lines_with(&format!("run_id={}", story["runs"][0]["id"]))
            .iter()
            .filter(|line| line.contains("change to Shelf"))
            .count(),
        1
    );

    assert_eq!(json!([story["state"], story["note"]]), json!(["at rest", null]));
    let mistyped = status_json(&shop, "/runs.json?controller=shop&queue=1&name=good").await;
    assert_eq!(mistyped["state"], "absent");
    let (code, refusal) = fetch(&shop, "status", "/runs.json?controller=shop&queue=9&name=good").await;
    assert!(code == 400 && refusal.starts_with("`queue` is"), "{code} {refusal}");

    let standby = site.run(serving(site.operator::<Shop>())).await;
    let sees_the_leader =
        |seen: Value| seen["phase"] == "standby" && seen["lock"]["holder"] == status["lock"]["identity"];
    until("the standby names the leader", async || {
        sees_the_leader(status_json(&standby, "/status.json").await)
    })
    .await;
    let story = status_json(&standby, "/runs.json?controller=shop&queue=1&namespace=default&name=good").await;
    assert!(story["note"].as_str().unwrap().contains("ask the leader"), "{story}");
}

#[tokio::test]
async fn its_size_does_not_follow_the_number_of_keys_and_it_refuses_foreign_hosts() {
    let site = Site::new().await;
    site.apply_all((0..200).map(|number| Widget::with(&format!("w-{number}"), &"<".repeat(10_000))))
        .await
        .unwrap();
    let shop = site.run(serving(site.operator::<Shop>())).await;
    let all_fail = async || {
        Some(status_json(&shop, "/status.json").await).filter(|status| status["queues"][1]["failing"] == 200)
    };
    assert!(eventually("all have failed", all_fail).await.to_string().len() < 300_000);
    let found = status_json(&shop, "/keys.json?search=w-1").await;
    assert_eq!(json!([found["keys"].as_array().unwrap().len(), found["hasMore"]]), json!([20, true]));
    assert_eq!(fetch(&shop, "status", "/runs.json?controller=other").await.0, 400);

    let address = address_of(&shop, "status").await;
    let hosts = [
        ("localhost:9", 200),
        ("127.0.0.1", 200),
        ("[::1]:80", 200),
        ("example.com", 403),
        ("localhost.example.com", 403),
        ("127.0.0.1.example.com", 403),
        ("192.0.2.1:8082", 403),
        ("example.com@localhost", 403),
        ("localhost\r\nHost: example.com", 403),
    ];
    for (host, code) in hosts {
        assert_eq!(
            exchange(&address, &format!("GET /status.json HTTP/1.1\r\nHost: {host}\r\n\r\n")).await.0,
            code,
            "{host}"
        );
    }
}

/// A script that returns whether the page is dark, and the lowest WCAG contrast between any text and its background.
const LEAST_CONTRAST: &str = r#"(() => {
    const luminance = (colour) => colour.match(/[\d.]+/g).slice(0, 3).map((part) => part / 255)
        .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4))
        .reduce((sum, part, at) => sum + part * [0.2126, 0.7152, 0.0722][at], 0.05);
    const behind = (node) => getComputedStyle(node).backgroundColor.startsWith("rgba") ? behind(node.parentElement) : getComputedStyle(node).backgroundColor;
    const texts = [...document.querySelectorAll("header *, main :not(svg, svg *)")].filter((node) => node.checkVisibility() && node.textContent);
    const ratios = texts.map((node) => luminance(getComputedStyle(node).color) / luminance(behind(node)));
    return [luminance(behind(document.body)) < 0.5, Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)))];
})()"#;

#[tokio::test]
async fn a_browser_shows_it_all_with_names_and_errors_as_text_in_light_and_dark() {
    let site = Site::new().await;
    let shop = shop(&site).await;
    let address = address_of(&shop, "status").await;
    let mut browsers = Vec::new();
    for is_dark in [true, false] {
        let browser = Browser::start(&site, is_dark).await;
        browser.open(&format!("http://{address}/")).await;
        browser.shows("#summary", "This replica leads").await;
        let failing = browser.shows("#failing", &format!("Widget * by {MARKUP:?}")).await;
        assert!(
            [&format!("cannot stock {MARKUP}"), "on a change", " min"]
                .iter()
                .all(|text| failing.contains(text)),
            "{failing}"
        );
        let contrast = browser.evaluate(LEAST_CONTRAST).await;
        assert!(contrast[0] == is_dark && contrast[1].as_f64() >= Some(4.5), "{contrast}");
        browsers.push(browser);
    }
    let browser = browsers.pop().unwrap();
    browser.shows("#caches", "shelves.test.example.com").await;
    browser.shows("#queues", "Widget groups").await;
    assert_eq!(browser.shows("#graph g text", "shop").await, "Shelf ConfigMap Widget ConfigMap Widget shop");

    browser.type_into("#search", "good").await;
    browser.shows("#found", "Widget default/good").await;
    browser.click("#found a").await;
    let story = browser.shows("#key", "change to Shelf top").await;
    assert!(
        story.contains("apply ConfigMap default/good") && story.contains("Widget default/good (unchanged)"),
        "{story}"
    );
    site.configs.delete("good", &Default::default()).await.unwrap();
    browser.shows("#key", "change to ConfigMap default/good").await;
    browser.evaluate("document.querySelector('#failing a').click()").await;
    browser.shows("#key", "no such aisle").await;

    let strays = "[document.images.length, performance.getEntriesByType('resource').filter(({ name }) => !name.startsWith(location.origin)).length]";
    assert_eq!(
        (browser.evaluate(strays).await, browser.evaluate("document.title").await),
        (json!([0, 0]), json!("test: reconciling"))
    );
    shop.stop().await.unwrap();
    browser.shows("#offline", "does not answer").await;
}
