//! `plan` and `--version`, against a real API server.

use std::process::Command;

use operator_testing::{Binary, Cluster, Result};

use crate::{
    app,
    plan_check::{a_run_does_what_the_plan_says, plan},
};

const PROGRAM: &str = env!("CARGO_BIN_EXE_webapp");

#[tokio::test]
async fn a_run_creates_restarts_and_deletes_what_was_planned() -> Result {
    let cluster = Cluster::builder().local().crds_of(Binary::new(PROGRAM)).start().await?;
    assert_eq!(plan(&cluster, PROGRAM, "text").await, (Some(0), "No changes.\n".into()));
    cluster.apply_all([app("shop", 2, Some(8080)), app("idle", 0, None)]).await?;
    assert_eq!(a_run_does_what_the_plan_says(&cluster, PROGRAM).await?.1.len(), 5);

    for mut app in [app("shop", 2, None), app("idle", 0, None)] {
        app.spec.image = "example.com/app:2".into();
        cluster.apply(&app).await?;
    }
    let text = plan(&cluster, PROGRAM, "text").await.1;
    let expected =
        ["~ change and restart Deployment default/shop\n", "].image: \"example.com/app:1\"\n    + spec."];
    assert!(expected.iter().all(|part| text.contains(part)), "{text}");
    let (code, changes) = a_run_does_what_the_plan_says(&cluster, PROGRAM).await?;
    assert_eq!(changes[..3], ["change Deployment idle", "restart Deployment shop", "delete Service shop"]);
    assert_eq!(code, 3);
    Ok(())
}

#[test]
fn the_version_is_that_of_the_crate() {
    let printed = Command::new(PROGRAM).arg("--version").output().unwrap().stdout;
    assert_eq!(String::from_utf8(printed).unwrap(), concat!("webapp ", env!("CARGO_PKG_VERSION"), "\n"));
}
