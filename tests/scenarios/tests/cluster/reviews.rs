//! Webhook requests that no API server would send, and the largest requests that an API server would send.

use tokio::{io::AsyncReadExt, net::TcpStream};

use crate::support::{tls::*, *};

const PATH: &str = "/validate--v1-configmap";

#[derive(Controller)]
struct Scales;

#[hooks]
impl Scales {
    #[validate(timeout = "30s")]
    async fn weigh(&self, cx: &AdmissionCx, config: &ConfigMap) -> Result<()> {
        cx.warn(config.data.iter().flatten().map(|(_, value)| value.len()).sum::<usize>().to_string());
        Ok(())
    }
}

fn review(object: serde_json::Value) -> serde_json::Value {
    let request = json!({"uid": "1", "kind": {"group": "", "version": "v1", "kind": "ConfigMap"}, "operation": "CREATE", "object": object});
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
}

#[tokio::test]
async fn a_malformed_oversized_or_slow_request_is_told_what_is_wrong_and_holds_up_no_other() {
    let site = Site::new().await;
    let operator = site.start::<Scales>().await;
    let sound = review(json!({"metadata": {}, "data": {"a": "bc"}}));
    let (text, start) =
        (sound.to_string(), format!("POST {PATH} HTTP/1.1\r\ncontent-type: application/json\r\n"));
    let cases = [
        (post(PATH, "{hunter2"), 400, "no AdmissionReview of admission.k8s.io/v1: it goes wrong at line 1"),
        (post(PATH, &text.replace("CREATE", "hunter2")), 400, "it goes wrong at"),
        (post(PATH, &text.replace("\"uid\"", "\"id\"")), 400, "missing field `uid`"),
        (post(PATH, &text.replace("k8s.io/v1", "k8s.io/v1beta1")), 400, "no AdmissionReview"),
        (post(PATH, &text.replace("ConfigMap", "Secret")), 400, "only a ConfigMap"),
        (post(PATH, &review(json!(null)).to_string()), 400, "no object"),
        (post("/other", &text), 404, "no webhook at this path"),
        (format!("GET {PATH} HTTP/1.1\r\n\r\n"), 405, "POST"),
        (post(PATH, &text).replace("application/json", "text/plain"), 415, "application/json"),
        (format!("{start}content-length: 40000000\r\n\r\n"), 413, "at most 32 MiB"),
        (format!("{start}content-length: 10\r\n\r\n{{"), 408, "the body did not arrive"),
        (start.clone(), 408, "the headers did not arrive"),
    ];
    let refused = cases.iter().map(async |(request, code, reason)| {
        let (found, body) = send(&site, &operator, request.as_bytes()).await;
        assert!(
            found == *code && body.contains(reason) && !body.contains("hunter2"),
            "{request}: {found} {body}"
        );
    });
    let (_, answer) = tokio::join!(futures::future::join_all(refused), ask(&site, &operator, PATH, &sound));
    assert_eq!(answer, json!({"uid": "1", "allowed": true, "warnings": ["2"]}));

    let endless = format!("{start}transfer-encoding: chunked\r\n\r\n3000000\r\n{}", " ".repeat(33 << 20));
    assert_eq!(send(&site, &operator, endless.as_bytes()).await.0, 413);
    let deep = text.replace(r#""bc""#, &format!("{}{}", "[".repeat(100_000), "]".repeat(100_000)));
    assert!(send(&site, &operator, post(PATH, &deep).as_bytes()).await.1.contains(r#""allowed":false"#));
    let address = address_of(&operator, "webhook").await;
    assert_eq!(
        exchange(&address, "GET / HTTP/1.0\r\n\r\n").await,
        (400, "this address speaks only HTTPS\n".into())
    );
    assert_eq!(TcpStream::connect(&address).await.unwrap().read(&mut [0]).await.unwrap(), 0);

    // This makes the largest review: Go's JSON encoder escapes each of these characters as six bytes, and the review of
    // an update contains the object twice.
    for letter in ["<", ">"] {
        site.put(config_map("large", &[("text", &letter.repeat(1_048_000))])).await;
    }
}
