use k8s_openapi::api::core::v1::Pod;
use operator_core::prelude::*;

#[derive(Controller)]
struct Demo {
    #[handle(verbs = [get, exec])] // <-
    _pods: Raw<Pod>,
}

fn main() {}
