//! Helpers that fetch an operator's probes, metrics and other HTTP pages.

use operator_core::Operator;
use operator_testing::{Process, until};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub const SERVING: [&str; 3] = [
    "--health-probe-bind-address=127.0.0.1:0",
    "--metrics-bind-address=127.0.0.1:0",
    "--status-bind-address=127.0.0.1:0",
];

/// Has the effect of the [`SERVING`] flags, for an operator that runs in this process.
pub fn serving(operator: Operator) -> Operator {
    let any_port = ([127, 0, 0, 1], 0);
    operator.health_probe_bind_address(any_port).metrics_bind_address(any_port).status_bind_address(any_port)
}

/// Reads a server's address from the operator's log. `server` is the start of the server's `--*-bind-address` flag,
/// such as `metrics`.
pub async fn address_of(operator: &Process, server: &str) -> String {
    let announcement = format!("serving --{server}-bind-address on ");
    operator.logged(&announcement).await;
    operator.log().split_once(&announcement).unwrap().1.split(['\n', '"']).next().unwrap().to_owned()
}

/// The status code and the body of the reply to `request`.
pub async fn exchange(address: &str, request: &str) -> (u16, String) {
    let (mut stream, mut reply) = (tokio::net::TcpStream::connect(address).await.unwrap(), Vec::new());
    // Ignore errors, because a server that refuses a request can close the connection before reading the whole request.
    let _ = stream.write_all(request.as_bytes()).await;
    let _ = stream.read_to_end(&mut reply).await;
    let reply = String::from_utf8(reply).unwrap();
    (reply.split(' ').nth(1).unwrap().parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

pub async fn fetch(operator: &Process, server: &str, path: &str) -> (u16, String) {
    exchange(&address_of(operator, server).await, &format!("GET {path} HTTP/1.0\r\n\r\n")).await
}

pub async fn probe(operator: &Process, path: &str) -> (u16, String) {
    fetch(operator, "health-probe", path).await
}

/// Waits until the probe at `path` responds with `code`, and with `text` in the body.
pub async fn probe_says(operator: &Process, path: &str, code: u16, text: &str) {
    let says_so =
        async || matches!(probe(operator, path).await, (found, body) if found == code && body.contains(text));
    until(&format!("{path} gives {code} and {text:?}"), says_so).await;
}

pub async fn status_json(operator: &Process, path: &str) -> Value {
    serde_json::from_str(&fetch(operator, "status", path).await.1).unwrap()
}

/// Returns the value of a series. The labels in `series` must be written exactly as on the `/metrics` page.
pub async fn series(operator: &Process, series: &str) -> Option<f64> {
    let (_, metrics) = fetch(operator, "metrics", "/metrics").await;
    metrics
        .lines()
        .find_map(|line| line.replace("{}", "").strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

/// The value of a metric for the watch of Widgets.
pub async fn metric(operator: &Process, name: &str) -> Option<f64> {
    series(operator, &format!(r#"{name}{{watch="widgets.test.example.com"}}"#)).await
}
