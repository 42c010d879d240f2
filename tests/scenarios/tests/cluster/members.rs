//! Member clusters, on real API servers. The simulation's tests have the faults and the timing.

use operator_core::Gauge;

use crate::support::*;

/// Keeps a ConfigMap for each Widget at home, and another in each member.
#[derive(Controller)]
struct Spreader {
    members: Members,
    originals: Owned<ConfigMap>,
    #[handle(in_members)]
    copies: Owned<ConfigMap>,
}

#[hooks]
impl Spreader {
    #[reconcile]
    async fn spread(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let named = |suffix| config_map(&format!("{}-{suffix}", widget.name_any()), &[]);
        self.originals.apply_only(cx, widget, [named("original")]).await?;
        let copy = async |cx| Ok(self.copies.apply_only(&cx, widget, [named(&widget.spec.value)]).await?);
        self.members.only_in(cx, widget, self.members.list(cx)?, copy).await?.all().map(drop)
    }
}

#[derive(Controller)]
#[controller(each_member)]
struct Census {
    #[handle(name = "census_widgets", help = "Widgets")]
    widgets: Gauge,
}

#[hooks]
impl Census {
    #[reconcile_all]
    async fn count(&self, _: &Cx, widgets: &Group<Widget>) -> Result<()> {
        tracing::info!("counted");
        self.widgets.set(widgets.len() as f64);
        Ok(())
    }
}

fn secret(name: &str, kubeconfig: &str) -> Value {
    let metadata = json!({"name": name, "labels": {"sigs.k8s.io/multicluster-runtime-kubeconfig": "true"}});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"kubeconfig": kubeconfig}})
}

#[tokio::test]
async fn the_operators_own_cluster_can_be_a_member_and_a_kubeconfig_runs_no_program() {
    let site = Site::new().await;
    let (mut hostile, trace) = (site.kubeconfig_json(), site.folder().join("was-run"));
    hostile["users"][0]["user"] = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [trace]}});
    site.put(secret("home", &site.kubeconfig_json().to_string())).await;
    site.widget("a", "one").await;
    site.start::<Spreader>().await;
    for value in ["one", "two"] {
        site.widget("a", value).await;
        site.wait_for::<ConfigMap>(&format!("a-{value}"), |copy| copy.owner_references().is_empty())
            .await
            .unwrap();
    }
    site.wait_until_gone::<ConfigMap>("a-one").await.unwrap();
    site.settle().await.unwrap();
    assert!(
        site.has::<ConfigMap>("a-original").await.unwrap() && site.has::<ConfigMap>("a-two").await.unwrap()
    );

    site.put(secret("hostile", &hostile.to_string())).await;
    let event = site.event("KubeconfigRefused").await;
    assert_eq!(event.involved_object.name.as_deref(), Some("hostile"));
    assert!(!event.message.unwrap().contains("touch") && !trace.exists());
    hostile["users"][0]["user"] = json!({"token": "wrapped\ntoken"});
    site.put(secret("hostile", &hostile.to_string())).await;
    site.logged("has a token, a certificate or a key that is not valid").await;
    site.delete("a").await;
    site.wait_until_gone::<Widget>("a").await.unwrap();
    assert!(!site.has::<ConfigMap>("a-two").await.unwrap());
}

#[tokio::test]
async fn logs_metrics_and_the_status_data_name_the_cluster_and_no_member_affects_readiness() {
    let site = Site::new().await;
    let east = site.add_member("east").await.unwrap();
    let mut nowhere = site.kubeconfig_json();
    nowhere["clusters"][0]["cluster"]["server"] =
        json!(format!("https://127.0.0.1:{}", operator_testing::free_port().unwrap()));
    site.put(secret("down", &nowhere.to_string())).await;
    let replica = site.run(serving(Operator::new("test").crd::<Widget>().controller::<Census>())).await;
    east.apply(&Widget::with("a", "")).await.unwrap();
    site.settle().await.unwrap();

    probe_says(&replica, "/readyz", 200, "").await;
    assert!(
        site.lines_with("counted").iter().all(|line| line.contains(r#"cluster="east""#))
            && !site.lines_with("counted").is_empty()
    );
    for (name, value) in [
        (r#"census_widgets{cluster="east"}"#, 1.0),
        (r#"operator_member_up{cluster="east"}"#, 1.0),
        (r#"operator_member_up{cluster="down"}"#, 0.0),
        (r#"operator_member_state{cluster="down",state="unreachable"}"#, 1.0),
    ] {
        assert_eq!(series(&replica, name).await, Some(value), "{name}");
    }
    let members = status_json(&replica, "/status.json").await["members"].take();
    assert_eq!([&members[0]["name"], &members[1]["name"], &members[1]["state"]], ["down", "east", "ready"]);
    assert!(members[0]["reason"].as_str().unwrap().contains("refused"), "{members}");
    let key = status_json(&replica, "/keys.json?search=").await["keys"][0].take();
    assert_eq!([&key["cluster"], &key["title"]], ["east", "Widget * in the cluster east"]);

    east.give_up().await.unwrap();
    until("the member's series is gone", async || {
        series(&replica, r#"census_widgets{cluster="east"}"#).await.is_none()
    })
    .await;
}
