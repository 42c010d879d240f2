//! The operator under test gets the RBAC rights that its declarations imply, and no more.

use k8s_openapi::api::rbac::v1::{ClusterRole, PolicyRule, Role};

use crate::kinds::*;

/// Makes one child the owner of another child, which needs a right that no declaration implies. Ignores the API
/// server's refusal.
#[derive(Controller)]
struct Overreaching(Owned<ConfigMap>);

#[hooks]
impl Overreaching {
    #[reconcile]
    async fn serve(&self, cx: &Cx, order: &Order) -> Result<()> {
        let child = self.0.apply(cx, order, page("child", "")).await?;
        let _ = self.0.apply(cx, &child, page("grandchild", "")).await;
        Ok(())
    }
}

fn overreaching() -> ClusterBuilder {
    cluster().operator(operator::<Overreaching>).object(&order("a", ""))
}

#[tokio::test]
async fn a_missing_right_fails_the_test_even_if_the_hook_ignores_the_refusal() -> Outcome {
    assert_has(
        overreaching().start().await?.settle().await,
        &["lacks a right", "blockOwnerDeletion", "a `Cache` of a child's owner"],
    );
    let cluster = overreaching().all_rights().start().await?;
    cluster.settle().await?;
    assert!(cluster.has::<ConfigMap>("grandchild").await?);
    Ok(())
}

#[tokio::test]
#[should_panic(expected = "lacks a right")]
async fn it_does_so_in_a_test_that_never_waits_through_the_cluster() {
    let cluster = overreaching().start().await.unwrap();
    let is_refused = |write: &operator_testing::Request| write.status_code() == Some(403);
    operator_testing::until("it is refused", async || {
        cluster.requests(Requests::writes()).iter().any(is_refused)
    })
    .await;
}

#[derive(Controller)]
struct Modest {
    #[handle(own_namespace, fields = "metadata.name=key")]
    key: Cache<Secret>,
    receipts: Owned<ConfigMap>,
    status: StatusWriter<Order>,
}

#[hooks]
impl Modest {
    #[reconcile]
    async fn serve(&self, cx: &Cx, order: &Order) -> Result<()> {
        self.key.get_live(cx, Key::new(cx.operator_namespace(), "key")).await?;
        self.receipts.apply(cx, order, page("receipt", "")).await?;
        Ok(self.status.set(cx, order, answer("served")).await?)
    }

    #[finalize("test.example.com/tidy")]
    async fn tidy(&self, cx: &Cx, order: &Order) -> Result<Cleanup> {
        self.receipts.apply_only(cx, order, None).await?;
        Ok(Cleanup::Done)
    }
}

fn lines(rules: Option<Vec<PolicyRule>>) -> Vec<String> {
    let line = |rule: PolicyRule| {
        let names = rule.resource_names.map(|names| format!(" {}", names.concat())).unwrap_or_default();
        format!("{}{names}: {}", rule.resources.unwrap().concat(), rule.verbs.join(" "))
    };
    rules.into_iter().flatten().map(line).collect()
}

#[tokio::test]
async fn the_rights_are_narrowed_to_namespaces_and_names_and_are_enough() -> Outcome {
    let cluster = Cluster::start(|| operator::<Modest>().watch_namespace("shop")).await?;
    let mut placed = order("a", "");
    placed.metadata.namespace = Some("shop".into());
    cluster.apply(&placed).await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Order>("shop/a").await?.answer(), Some("served"));
    cluster.delete::<Order>("shop/a").await?;
    cluster.settle().await?;
    assert!(!cluster.has::<Order>("shop/a").await? && !cluster.has::<ConfigMap>("shop/receipt").await?);

    let own = cluster.api::<Role>().list(&Default::default()).await?.items.remove(0);
    let name = own.name_any();
    assert_eq!(
        lines(cluster.get::<ClusterRole>(&name).await?.rules),
        ["customresourcedefinitions orders.test.example.com: list watch"]
    );
    assert_eq!(
        lines(own.rules),
        [
            "events: create patch",
            "secrets key: get list watch",
            "secrets/finalizers key: update",
            "leases: create",
            "leases shop: get watch update"
        ]
    );
    assert_eq!(
        lines(cluster.get::<Role>(&format!("shop/{name}")).await?.rules),
        [
            "configmaps: get list watch create patch delete",
            "events: create patch",
            "orders: get list watch patch",
            "orders/finalizers: update",
            "orders/status: patch",
        ]
    );
    Ok(())
}

/// Makes the write that each Order's item names, in the namespace that has the Order's name.
#[derive(Controller)]
struct Narrow {
    #[handle(namespaces = ["shop"], verbs = [patch])]
    patcher: Writer<ConfigMap>,
    #[handle(own_namespace, verbs = [create])]
    creator: Writer<Secret>,
}

#[hooks]
impl Narrow {
    #[reconcile]
    async fn serve(&self, cx: &Cx, order: &Order) -> Result<()> {
        let mut page = page("page", "new");
        page.metadata.namespace = Some(order.name_any());
        let secret = Secret { metadata: page.metadata.clone(), ..Secret::default() };
        match order.spec.item.as_str() {
            "apply" => drop(self.patcher.apply(cx, page).await?),
            "delete" => self.patcher.delete(cx, &page).await?,
            "create" => drop(self.creator.create(cx, secret).await?),
            _ => drop(self.creator.create_if_absent(cx, secret).await?),
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_narrowed_writer_gets_and_does_no_more_than_it_states() -> Outcome {
    let mut harness = Harness::new(operator::<Narrow>)?;
    let refusals = [
        ("shop", "apply", "lacks the verb `create`"),
        ("shop", "delete", "lacks the verb `delete`"),
        ("default", "apply", "narrowed to other namespaces"),
        ("shop", "create", "narrowed to other namespaces"),
        ("default", "create if absent", "lacks the verb `get`"),
    ];
    for (namespace, item, reason) in refusals {
        harness.apply(&order(namespace, item))?;
        assert_has(harness.reconcile::<Order>(namespace), &[reason]);
    }
    assert!(harness.requests(Requests::writes()).is_empty());

    let cluster = cluster().operator(operator::<Narrow>).second_pass(false).start().await?;
    let mut old = page("page", "old");
    old.metadata.namespace = Some("shop".into());
    cluster.apply(&old).await?;
    cluster.apply_all([order("shop", "apply"), order("default", "create")]).await?;
    cluster.settle().await?;
    assert!(text_of(&cluster.get("shop/page").await?) == "new" && cluster.has::<Secret>("page").await?);
    let roles = cluster.list::<Role>().await?.into_iter().map(|role| lines(role.rules));
    assert_eq!(
        Vec::from_iter(roles),
        [
            &["secrets: create", "leases: create", "leases shop: get watch update"][..],
            &["configmaps: get patch"]
        ]
    );
    Ok(())
}

/// Creates an Order in a namespace that its cache of Orders does not cover, and writes that Order's status.
#[derive(Controller)]
struct Forwarder {
    orders: Writer<Order>,
    status: StatusWriter<Order>,
}

#[hooks]
impl Forwarder {
    #[reconcile(own_namespace)]
    async fn forward(&self, cx: &Cx, _: &Order) -> Result<()> {
        let mut copy = order("copy", "");
        copy.metadata.namespace = Some("kube-public".into());
        let copy = self.orders.apply(cx, copy).await?;
        Ok(self.status.set(cx, &copy, answer("forwarded")).await?)
    }
}

#[tokio::test]
async fn a_narrow_cache_takes_no_right_to_a_status_away() -> Outcome {
    let cluster = cluster().operator(operator::<Forwarder>).object(&order("a", "")).start().await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Order>("kube-public/copy").await?.answer(), Some("forwarded"));
    Ok(())
}
