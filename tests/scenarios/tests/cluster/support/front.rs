//! A loopback proxy in front of the API server, for responses that a real API server cannot be made to give.

use std::{convert::Infallible, path::PathBuf, process::Command};

use http::{Request, Response};
use hyper::body::Incoming;
use kube::client::Body;

use super::*;

/// Starts the proxy, and returns a kubeconfig that points to it. If `answer` returns `None`, the request is forwarded
/// to the cluster with full rights.
pub async fn front(
    site: &Site,
    answer: impl Fn(&Request<Incoming>) -> Option<(u16, Value)> + Clone + Send + 'static,
) -> PathBuf {
    let (listener, mut config) = (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), site.config());
    config.default_retry = false;
    let (client, server) =
        (kube::Client::try_from(config).unwrap(), format!("http://{}", listener.local_addr().unwrap()));
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let (client, answer) = (client.clone(), answer(&request));
        async move {
            let (mut head, body) = request.into_parts();
            let (code, text) = match answer {
                Some(answer) => answer,
                None => {
                    head.headers.remove(http::header::HOST);
                    head.headers.remove(http::header::AUTHORIZATION);
                    let body = http_body_util::BodyExt::collect(body)
                        .await
                        .map(|all| all.to_bytes())
                        .unwrap_or_default();
                    match client.send(Request::from_parts(head, body.into())).await {
                        Ok(reply) => return Ok(reply),
                        Err(_) => (502, Value::Null),
                    }
                }
            };
            let reply = Response::builder()
                .status(code)
                .header("content-type", "application/json")
                .header("retry-after", "60");
            Ok::<_, Infallible>(reply.body(Body::from(text.to_string().into_bytes())).unwrap())
        }
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let io = hyper_util::rt::TokioIo::new(stream);
            tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(io, service.clone()));
        }
    });
    site.kubeconfig_with(json!({"server": server, "certificate-authority-data": null}), json!({}))
}

pub fn refusal(code: u16, message: &str) -> (u16, Value) {
    (
        code,
        json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "message": message}),
    )
}

pub async fn refusing(
    site: &Site,
    is_refused: fn(&Request<Incoming>) -> bool,
    code: u16,
    message: &'static str,
) -> PathBuf {
    front(site, move |request| is_refused(request).then(|| refusal(code, message))).await
}

impl Site {
    pub fn kubeconfig_json(&self) -> Value {
        serde_json::from_slice(&std::fs::read(self.kubeconfig()).unwrap()).unwrap()
    }

    /// Writes a copy of the cluster's kubeconfig with merge patches applied to its `cluster` and `user` entries, and
    /// returns the path.
    pub fn kubeconfig_with(&self, cluster: Value, user: Value) -> PathBuf {
        let mut kubeconfig = self.kubeconfig_json();
        json_patch::merge(&mut kubeconfig["clusters"][0]["cluster"], &cluster);
        json_patch::merge(&mut kubeconfig["users"][0]["user"], &user);
        self.file(kubeconfig.to_string())
    }

    pub fn file(&self, text: impl AsRef<[u8]>) -> PathBuf {
        let file = self.folder().join(format!("file-{}", fastrand::u64(..)));
        std::fs::write(&file, text).unwrap();
        file
    }

    /// Starts `subject` as a user would: without the test's proxy, and without an RBAC role of its own.
    pub fn spawn_subject(&self, kubeconfig: &std::path::Path, flags: &[&str]) -> Process {
        let mut subject = Command::new(SUBJECT);
        subject.env("KUBECONFIG", kubeconfig).env_remove("KUBERNETES_SERVICE_HOST").args(flags);
        self.spawn(subject).unwrap()
    }
}
