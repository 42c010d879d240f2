//! A real headless browser, driven over WebDriver: Chromium or Firefox from the PATH, or else Firefox from conda-forge.

use std::{path::PathBuf, process::Command};

use operator_testing::{Cluster, Process, eventually, free_port, programs::Program};
use serde_json::{Value, json};

/// conda-forge's Firefox package expects the system to provide these libraries, so they are installed with it.
const FIREFOX: Program = Program::new("firefox", "firefox gtk3 alsa-lib dbus xorg-libxtst");
const GECKODRIVER: Program = Program::new("geckodriver", "geckodriver");

/// A browser session. The browser is stopped together with the cluster that started it.
pub struct Browser {
    session: String,
    is_chromium: bool,
    _driver: Process,
}

fn on_path(names: &[&str]) -> Option<PathBuf> {
    let folders = Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH")?));
    names
        .iter()
        .flat_map(|name| folders.iter().map(move |folder| folder.join(name)))
        .find(|program| program.is_file())
}

impl Browser {
    pub async fn start(cluster: &Cluster, is_dark: bool) -> Self {
        let chromium =
            on_path(&["chromium", "chromium-browser", "google-chrome"]).zip(on_path(&["chromedriver"]));
        let is_chromium = chromium.is_some();
        let (mut driver, capabilities) = if let Some((browser, driver)) = chromium {
            let quiet = [
                "--headless",
                "--disable-gpu",
                "--disable-quic",
                "--no-first-run",
                "--disable-background-networking",
                "--disable-component-update",
                "--disable-sync",
            ];
            let is_root = Command::new("id").arg("-u").output().unwrap().stdout == b"0\n";
            let flags = quiet
                .into_iter()
                .chain(is_root.then_some("--no-sandbox"))
                .chain(is_dark.then_some("--force-dark-mode"));
            (
                Command::new(driver),
                json!({"goog:chromeOptions": {"binary": browser, "args": Vec::from_iter(flags)}}),
            )
        } else {
            let (mut browser, mut driver) =
                (FIREFOX.find().await.unwrap(), Command::new(GECKODRIVER.find().await.unwrap()));
            let (real, libraries) =
                (browser.with_file_name("FirefoxApp/firefox"), browser.with_file_name("../lib"));
            if real.is_file() {
                browser = real;
                driver.env("LD_LIBRARY_PATH", libraries);
            }
            // DNS is disabled, so that Firefox contacts no outside server.
            let preferences = json!({"layout.css.prefers-color-scheme.content-override": u8::from(!is_dark), "network.dns.disabled": true, "network.proxy.type": 0});
            (
                driver,
                json!({"moz:firefoxOptions": {"binary": browser, "args": ["-headless"], "prefs": preferences}}),
            )
        };
        let port = free_port().unwrap();
        driver.arg(format!("--port={port}")).env("HOME", cluster.folder()).env("TMPDIR", cluster.folder());
        if capabilities.get("moz:firefoxOptions").is_some() {
            driver.arg(format!("--websocket-port={}", free_port().unwrap()));
        }
        let _driver = cluster.spawn(driver).unwrap();
        eventually("the driver listens", async || {
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.ok()
        })
        .await;
        let sessions = format!("http://127.0.0.1:{port}/session");
        let opened = post(sessions.clone(), json!({"capabilities": {"alwaysMatch": capabilities}})).await;
        Self {
            session: format!("{sessions}/{}", opened["sessionId"].as_str().unwrap()),
            is_chromium,
            _driver,
        }
    }

    pub async fn open(&self, url: &str) {
        self.command("url", json!({"url": url})).await;
    }

    /// Sets the size of the page. A window cannot be as narrow as a phone, so Chromium emulates the width.
    pub async fn resize(&self, width: u32, height: u32) {
        self.command("window/rect", json!({"width": width, "height": height})).await;
        if self.is_chromium {
            let size = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
            self.command(
                "goog/cdp/execute",
                json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": size}),
            )
            .await;
        }
    }

    pub async fn back(&self) {
        self.command("back", json!({})).await;
    }

    /// Waits until `expression` is true in the page.
    pub async fn until(&self, expression: &str) {
        eventually(expression, async || (self.evaluate(expression).await == true).then_some(())).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.command("execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    /// Waits until the elements that match `selector` show `text`, and returns all their visible text.
    pub async fn shows(&self, selector: &str, text: &str) -> String {
        let visible = format!(
            "[...document.querySelectorAll({selector:?})].filter((node) => node.checkVisibility()).map((node) => node.innerText ?? node.textContent).join(' ')"
        );
        let shown = async || {
            self.evaluate(&visible).await.as_str().filter(|shown| shown.contains(text)).map(str::to_owned)
        };
        eventually(&format!("{selector} shows {text:?}"), shown).await
    }

    pub async fn type_into(&self, selector: &str, text: &str) {
        self.command(&format!("element/{}/value", self.find(selector).await), json!({"text": text})).await;
    }

    pub async fn click(&self, selector: &str) {
        self.command(&format!("element/{}/click", self.find(selector).await), json!({})).await;
    }

    async fn find(&self, selector: &str) -> String {
        let found = self.command("element", json!({"using": "css selector", "value": selector})).await;
        found.as_object().unwrap().values().next().unwrap().as_str().unwrap().to_owned()
    }

    async fn command(&self, path: &str, body: Value) -> Value {
        post(format!("{}/{path}", self.session), body).await
    }
}

async fn post(url: String, body: Value) -> Value {
    let exchange = move || {
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
        let mut reply = agent.post(&url).content_type("application/json").send(body.to_string()).unwrap();
        let text = reply.body_mut().read_to_string().unwrap();
        assert!(reply.status().is_success(), "the browser refuses {url}: {text}");
        serde_json::from_str::<Value>(&text).unwrap()["value"].take()
    };
    tokio::task::spawn_blocking(exchange).await.unwrap()
}
