//! The names of gateway-api 0.22 that the manual uses. Like that crate's, they know nothing of this workspace's kube.

pub mod httproutes {
    use serde::{Deserialize, Serialize};

    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub struct HttpRouteSpec {
        pub hostnames: Option<Vec<String>>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub struct HttpRouteStatus {}
}
