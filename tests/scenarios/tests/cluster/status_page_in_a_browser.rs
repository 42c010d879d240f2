//! The status page in a real browser.

use crate::{
    status_page::{MARKUP, aisles, shop},
    support::{browser::Browser, *},
};

/// WebDriver's codes for these keys.
const ENTER: &str = "\u{e007}";
const DOWN: &str = "\u{e015}";

const FITS: &str = "[...document.querySelectorAll('body :not(svg, svg *)')].every((node) => \
    node.getBoundingClientRect().right <= innerWidth && (node.matches('.scrolls') || node.scrollHeight <= node.clientHeight + 3 || !node.clientHeight))";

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

/// Waits until the page has been refreshed twice more.
async fn refreshes(browser: &Browser) {
    let count =
        "performance.getEntriesByType('resource').filter(({ name }) => name.includes('status.json')).length";
    browser.evaluate("performance.clearResourceTimings()").await;
    browser.until(&format!("{count} >= 3")).await;
}

#[tokio::test]
async fn it_shows_names_and_errors_as_text_in_light_and_dark_and_says_when_its_data_is_old() {
    let site = Site::new().await;
    let shop = shop(&site).await;
    let address = address_of(&shop, "status").await;
    let mut browsers = Vec::new();
    for is_dark in [true, false] {
        let browser = Browser::start(&site, is_dark).await;
        browser.open(&format!("http://{address}/")).await;
        browser.shows("#summary", "This replica leads").await;
        let failing = browser.shows("#failing", &format!("Widget group {MARKUP:?}")).await;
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
    assert_eq!(browser.shows("#graph g text", "shop").await, "Shelf ConfigMap Widget ConfigMap Widget shop");
    assert_eq!(browser.evaluate("document.title").await, "test: 2 failing");

    browser.resize(390, 700).await;
    browser.until(FITS).await;
    // A link to a key, as release 0.1 made them, leads to its object.
    browser.open(&format!("http://{address}/#controller=shop&queue=1&namespace=default&name=bad")).await;
    browser.shows("#answer", &format!("cannot stock {MARKUP}")).await;
    browser.until(FITS).await;
    browser.click("#related a").await;
    browser.shows("#answer", "no such aisle").await;
    browser.open(&format!("http://{address}/#controller=nobody")).await;
    browser.shows("#answer", "This link leads nowhere").await;
    let strays = "[document.images.length, performance.getEntriesByType('resource').filter(({ name }) => !name.startsWith(location.origin)).length]";
    assert_eq!(browser.evaluate(strays).await, json!([0, 0]));

    browser.open(&format!("http://{address}/#kind=Widget&namespace=default&name=good")).await;
    let runs = browser.shows("#runs", "change to Shelf top").await;
    assert!(runs.contains("apply ConfigMap default/good") && runs.contains("data.shelf"), "{runs}");
    browser.evaluate("scrollTo(0, 10000)").await;
    shop.stop().await.unwrap();
    browser.shows("#staleness", "does not answer. What you see is").await;
    browser
        .until("scrollY > 0 && document.querySelector('#staleness').getBoundingClientRect().top === 0")
        .await;
    let colour = |selector| format!("getComputedStyle(document.querySelector('{selector}')).color");
    browser
        .until(&format!(
            "document.title.endsWith('no answer') && {} === {}",
            colour(".pill.good"),
            colour(".faint")
        ))
        .await;
}

#[tokio::test]
async fn the_keyboard_and_back_work_and_an_update_keeps_the_selection_the_focus_and_the_scroll() {
    let site = Site::new().await;
    let replica = aisles(&site).await;
    let browser = Browser::start(&site, false).await;
    browser.resize(1000, 600).await;
    browser.open(&format!("http://{}/", address_of(&replica, "status").await)).await;
    browser.shows("#refused", "and 74 more like it").await;
    browser.click("#refused h2 a").await;
    browser.shows("#list", "1 to 50 of 75").await;
    browser.click("#list nav a").await;
    browser.shows("#list", "51 to 75 of 75").await;

    let row = r#"#list a[href$="w-70"]"#;
    browser.click(row).await;
    browser.shows("#answer", "Widget default/w-70 is refused").await;
    browser.shows("#runs", "Shelf top not found").await;
    browser.until("scrollY === 0").await;
    browser.back().await;
    browser.until(&format!("scrollY > 0 && document.activeElement.matches('{row}')")).await;

    // The list changes while text in it is selected.
    browser.evaluate("(getSelection().selectAllChildren(window.kept = document.activeElement), 0)").await;
    site.delete("w-72").await;
    browser.shows("#list", "51 to 74 of 74").await;
    refreshes(&browser).await;
    let kept = "[String(getSelection()), document.activeElement === kept, kept.isConnected, scrollY > 0]";
    assert_eq!(browser.evaluate(kept).await, json!(["Widget default/w-70", true, true, true]));

    browser.type_into(row, "/").await;
    browser.until("document.activeElement.id === 'search'").await;
    browser.type_into("#search", "WIDGET default/w-7").await;
    browser.shows("#found", "Widget default/w-72\ndeleted").await;
    site.widget("w-79", "top").await;
    browser.shows("#found", "Widget default/w-79").await;
    browser.type_into("#search", DOWN).await;
    browser.until("document.activeElement.innerText === 'Widget default/w-70'").await;
    browser.type_into("#search", &format!("9{ENTER}")).await;
    browser.shows("#answer", "Widget default/w-79 is refused").await;
    site.put(Shelf::with("top", "")).await;
    browser.shows("#answer", "Widget default/w-79 is fine").await;
    browser.back().await;
    browser.until("document.querySelector('#search').value === 'WIDGET default/w-79' && !!document.querySelector('#found')").await;
}
