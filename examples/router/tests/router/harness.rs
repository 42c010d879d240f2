//! Runs the hook step by step in a `Harness`, with no cluster.

use std::time::Duration;

use operator_core::Key;
use operator_testing::{Harness, Result};
use router::api::{Route, RouterConfig};

use crate::{file_in, reason, route, router};

#[test]
fn the_file_is_published_before_any_route_is_called_accepted() -> Result {
    let mut harness = Harness::new(router::operator)?;
    harness.apply(&router("edge", 8080))?;
    harness.apply_all([
        route("bad", "a;b", "/", "192.0.2.1:80"),
        route("shop", "shop.example.com", "/", "192.0.2.2:80"),
    ])?;
    let run = harness.reconcile_all::<Route, _>(&Key::<RouterConfig>::new("default", "edge"))?;
    assert_eq!(
        (run.reads(), run.writes()[0]),
        (
            vec!["RouterConfig default/edge", "Route * that do not decode"],
            "apply ConfigMap default/edge-nginx"
        )
    );
    assert_eq!(
        Vec::from_iter(harness.list::<Route>()?.iter().map(|route| reason(&route.status))),
        ["InvalidHost", "Accepted"]
    );
    let file = file_in(run.written().remove(0));
    assert!(file.contains("192.0.2.2") && !file.contains("192.0.2.1"), "{file}");
    Ok(())
}

#[test]
fn changes_are_gathered_for_a_quarter_of_a_second_and_wait_two_at_most() -> Result {
    let mut harness = Harness::new(router::operator)?;
    harness.apply(&router("edge", 8080))?;
    harness.settle()?;
    let mut renders_after = |number: u32, milliseconds| {
        harness.apply(&route(
            &format!("r{number}"),
            &format!("h{number}.example.com"),
            "/",
            "192.0.2.1:80",
        ))?;
        harness.advance(Duration::from_millis(milliseconds)).map(|runs| runs.keys().len())
    };
    let renders: Vec<_> = (0..10).map(|number| renders_after(number, 200)).collect::<Result<_>>()?;
    assert_eq!(renders, [0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
    assert_eq!((renders_after(10, 249)?, renders_after(11, 250)?), (0, 1));
    Ok(())
}
