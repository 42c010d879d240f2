//! `--metrics-secure`, with the API server's own reviews.

use k8s_openapi::api::core::v1::ServiceAccount;

use crate::support::*;

/// Returns the status code, or `None` if the handshake fails. With no `authority`, any certificate is taken.
async fn scrape(replica: &Replica, token: Option<&str>, authority: Option<&[u8]>) -> Option<u16> {
    let mut config =
        kube::Config::new(format!("https://{}", address_of(replica, "metrics").await).parse().unwrap());
    (config.accept_invalid_certs, config.root_cert) =
        (authority.is_none(), authority.map(|der| vec![der.into()]));
    (config.auth_info.token, config.default_retry) = (token.map(Into::into), false);
    let request = http::Request::get("/metrics").body(Vec::new().into()).unwrap();
    let reply = kube::Client::try_from(config).unwrap().send(request).await.ok()?;
    let code = reply.status().as_u16();
    let body = reply.into_body().collect_bytes().await.unwrap();
    assert_eq!(String::from_utf8_lossy(&body).contains("operator_info"), code == 200);
    Some(code)
}

async fn token_of(site: &Site, account: &str) -> String {
    site.put(object::<ServiceAccount>(json!({"metadata": {"name": account}}))).await;
    let (accounts, request) = (site.api::<ServiceAccount>(), json!({"spec": {}}));
    let reply: Value =
        accounts.create_subresource("token", account, &Default::default(), &request).await.unwrap();
    reply["status"]["token"].as_str().unwrap().into()
}

#[tokio::test]
async fn only_a_caller_with_the_right_gets_in_and_a_failed_review_lets_nobody_in() {
    let site = Site::new().await;
    let replica = site.run(subject().args(["--metrics-secure", "--metrics-bind-address=127.0.0.1:0"])).await;
    site.grant(json!([{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}])).await;
    let (reader, stranger) = (token_of(&site, "limited").await, token_of(&site, "stranger").await);

    assert_eq!(
        fetch(&replica, "metrics", "/metrics").await,
        (400, "this address speaks only HTTPS\n".into())
    );
    assert_eq!(scrape(&replica, None, None).await, Some(401));
    assert_eq!(scrape(&replica, Some("made-up"), None).await, Some(401));
    assert_eq!(scrape(&replica, Some(&stranger), None).await, Some(403));
    for review in ["tokenreviews", "subjectaccessreviews"] {
        let _fault = site.inject(Requests::all().to(review), Fault::Refuse(500));
        assert_eq!(scrape(&replica, Some(&reader), None).await, Some(503), "{review}");
    }
    until("the reader gets in", async || scrape(&replica, Some(&reader), None).await == Some(200)).await;

    let reviews = || site.count(Requests::all().to("tokenreviews"));
    let before = reviews();
    for _ in 0..5 {
        assert_eq!(scrape(&replica, Some(&reader), None).await, Some(200));
    }
    assert!(reviews() - before < 5, "the verdict is not remembered");
    assert!(replica.log().contains("nobody can read the metrics") && !replica.log().contains(&reader));
}

#[tokio::test]
async fn the_users_certificate_is_served_and_reloaded_and_a_damaged_one_is_not() {
    let site = Site::new().await;
    let (folder, flags) =
        (site.folder(), ["--metrics-secure", "--metrics-bind-address=127.0.0.1:0", "--metrics-cert-dir"]);
    let operator = subject().args(flags).args([folder]);
    assert!(last_words(&site.run(operator.clone()).await).await.contains("change --metrics-cert-dir"));

    let issue = || {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        std::fs::write(folder.join("tls.crt"), made.cert.pem()).unwrap();
        std::fs::write(folder.join("tls.key"), made.signing_key.serialize_pem()).unwrap();
        made.cert.der().to_vec()
    };
    let first = issue();
    let replica = site.run(operator).await;
    let is_served = async |certificate: &[u8]| scrape(&replica, None, Some(certificate)).await.is_some();
    assert!(is_served(&first).await);

    std::fs::write(folder.join("tls.key"), "damaged").unwrap();
    until("the damage is reported", async || {
        assert!(is_served(&first).await);
        replica.log().contains("last good pair")
    })
    .await;
    let second = issue();
    until("the new pair is served", async || is_served(&second).await).await;
    assert!(!is_served(&first).await);
}
