//! Children of mixed kinds, from rendered YAML, as one set.

use k8s_openapi::{
    api::{admissionregistration::v1::ValidatingWebhookConfiguration, batch::v1::Job, rbac::v1::ClusterRole},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind};

use crate::support::*;

/// A small add-on, with its documents in the worst order.
const LAMPS: &str = include_str!("../../bundles/lamps.yaml");

const LAMP_IS_GOING: &str =
    "waiting for Lamp lamps/porch: it is being deleted, and has the finalizer lamps.example.com/switch-off";

/// Installs the YAML in a Widget's value. The value `none` means that there is to be nothing.
macro_rules! installer {
    ($name:ident, $($options:tt)*) => {
        #[derive(Controller)]
        #[controller(name = "installer")]
        struct $name(#[handle($($options)*)] OwnedSet);

        #[hooks]
        impl $name {
            #[reconcile(ready_condition = "Ready")]
            async fn install(&self, cx: &Cx, widget: &Widget) -> Result<()> {
                let manifests = if widget.spec.value == "none" { Manifests::none() } else { (&widget.spec.value).into() };
                let applied = self.0.apply_only(cx, widget, manifests).await;
                let is_invalid = applied.as_ref().is_err_and(|error| error.kind() == operator_core::ErrorKind::Invalid);
                Ok(if is_invalid { applied.permanent() } else { applied.map_err(Error::from) }?.ready(cx)?)
            }
        }
    };
}

installer!(
    Installer,
    kinds = [
        "namespaces",
        "customresourcedefinitions.apiextensions.k8s.io",
        "configmaps",
        "secrets",
        "deployments.apps",
        "validatingwebhookconfigurations.admissionregistration.k8s.io",
    ],
    groups = ["lamps.example.com", "rbac.authorization.k8s.io"],
    escalate
);
installer!(
    Placeholders,
    kinds = ["secrets", "jobs.batch", "clusterroles.rbac.authorization.k8s.io"],
    groups = ["admissionregistration.k8s.io"],
    escalate
);
installer!(ConfigsOnly, kinds = ["configmaps"]);
installer!(SecretsRetired, kinds = ["configmaps"], retired = ["secrets"]);

fn document<K: operator_core::Kind>(name: &str) -> String {
    format!("---\napiVersion: {}\nkind: {}\nmetadata:\n  name: {name}\n", K::api_version(&()), K::kind(&()))
}

/// `LAMPS` without the documents of this kind.
fn lamps_without(kind: &str) -> String {
    Vec::from_iter(LAMPS.split("---\n").filter(|text| !text.contains(&format!("\nkind: {kind}\n"))))
        .join("---\n")
}

impl Site {
    /// Asks for `yaml`, and returns the message of the Widget's condition once the operator has settled.
    async fn install(&self, yaml: &str) -> String {
        self.widget("a", yaml).await;
        self.ready_message().await
    }

    async fn ready_message(&self) -> String {
        self.settle().await.unwrap();
        let conditions = self.get::<Widget>("a").await.unwrap().status.unwrap().conditions;
        conditions.get("Ready").unwrap().message.clone()
    }

    fn lamps(&self) -> Api<DynamicObject> {
        let lamp = ApiResource::from_gvk(&GroupVersionKind::gvk("lamps.example.com", "v1", "Lamp"));
        Api::namespaced_with(self.client(), "lamps", &lamp)
    }

    /// Does what the add-on's controller would.
    async fn finalize_lamp(&self, name: &str) {
        let finalized = Patch::Merge(json!({"metadata": {"finalizers": null}}));
        self.lamps().patch(name, &by("lamps"), &finalized).await.unwrap();
    }

    /// The resources of the successful writes with this verb, apart from the Widget's, without repeats.
    fn written(&self, verb: Verb) -> Vec<String> {
        let requests = self.requests(Requests::verb(verb));
        let landed = requests
            .iter()
            .filter(|request| request.status_code() < Some(300) && request.parameter("dryRun").is_none());
        let mut resources = Vec::from_iter(landed.map(|request| request.resource().to_owned()));
        resources.retain(|resource| !resource.starts_with("widgets") && resource != "events");
        resources.dedup();
        resources
    }
}

#[tokio::test]
async fn an_add_on_is_applied_in_order_costs_nothing_at_rest_and_is_removed_in_reverse() {
    let site = Site::new().await;
    let operator = site.start::<Installer>().await;
    let waiting = site.install(LAMPS).await;
    assert_eq!(
        waiting,
        "waiting for Deployment lamps/controller: its controller has not seen its latest change"
    );
    let order = [
        "customresourcedefinitions",
        "namespaces",
        "clusterroles",
        "configmaps",
        "secrets",
        "clusterrolebindings",
        "deployments",
        "lamps",
        "validatingwebhookconfigurations",
    ];
    assert_eq!(site.written(Verb::Patch), order);
    // The Lamp's CRD has no conditions, so the Lamp is not waited for.
    site.make_ready::<Deployment>("lamps/controller").await.unwrap();
    assert_eq!(site.ready_message().await, "");

    // The add-on fills its own Secret, which stays as it is.
    let filled = Patch::Merge(json!({"stringData": {"tls.key": "theirs"}}));
    Api::<Secret>::namespaced(site.client(), "lamps").patch("cert", &by("lamps"), &filled).await.unwrap();
    let operator = site.restart::<Installer>(operator).await;
    assert_eq!(site.count(Requests::writes().by(&operator)), 0);
    let requests = || site.count(Requests::all()) - site.count(Requests::all().to("leases"));
    let before = requests();
    site.patch("a", json!({"metadata": {"labels": {"run": "again"}}})).await;
    site.settle().await.unwrap();
    assert_eq!(requests(), before);

    // The Lamp has a finalizer, so its controller has to stay until that is removed.
    site.delete("a").await;
    assert_eq!(site.ready_message().await, LAMP_IS_GOING);
    assert_eq!(site.stored::<Widget>().await["status"]["conditions"][0]["reason"], "Deleting");
    assert_eq!(site.written(Verb::Delete), ["validatingwebhookconfigurations", "lamps"]);
    site.finalize_lamp("porch").await;
    site.wait_until_gone::<Widget>("a").await.unwrap();
    let deleted = site.written(Verb::Delete);
    assert_eq!(deleted.len(), order.len());
    assert_eq!(deleted[2..5], ["customresourcedefinitions", "deployments", "clusterrolebindings"]);
    assert_eq!(deleted[8], "namespaces");
    assert_eq!(site.lines_with("ERROR"), [""; 0]);
}

#[tokio::test]
async fn a_kind_that_is_dropped_while_no_operator_runs_is_pruned_and_drift_is_repaired() {
    let site = Site::new().await;
    let operator = site.start::<Installer>().await;
    site.install(LAMPS).await;
    operator.stop().await.unwrap();
    site.widget(
        "a",
        &lamps_without("ValidatingWebhookConfiguration").replace("name: settings", "name: renamed"),
    )
    .await;
    let _operator = site.start::<Installer>().await;
    site.settle().await.unwrap();
    assert_eq!(site.written(Verb::Delete), ["validatingwebhookconfigurations", "configmaps"]);
    assert!(!site.has::<ValidatingWebhookConfiguration>("lamps").await.unwrap());
    assert!(!json!(site.get::<Widget>("a").await.unwrap().annotations()).to_string().contains("webhook"));

    Cluster::delete::<ClusterRole>(&site, "lamps").await.unwrap();
    site.settle().await.unwrap();
    assert!(site.has::<ClusterRole>("lamps").await.unwrap());
}

#[tokio::test]
async fn a_mistake_names_its_document_and_nothing_is_applied_or_pruned() {
    let site = Site::new().await;
    let _operator = site.start::<ConfigsOnly>().await;
    site.install(&document::<ConfigMap>("old")).await;
    let new = document::<ConfigMap>("new");
    let cases = [
        (format!("{new}---\ndata:\n  key: \"hunter2\n"), "the YAML, line 8: it is not valid YAML"),
        (format!("{new}data: {{a: hunter2, a: b}}"), "the YAML, line 6: the key at column 20 is given twice"),
        (format!("{new}---\nkind: ConfigMap\n"), "the YAML, line 7: the object needs `apiVersion`"),
        (
            format!("{new}{new}  namespace: default"),
            "the document at line 7 of the YAML (ConfigMap \"new\") is the same object as the document at line 2 of",
        ),
        (
            format!("{new}{}", document::<Secret>("s")),
            "line 7 of the YAML (Secret \"s\") is of a kind that the field `0` does not state. Add \"secrets\"",
        ),
        (format!("{new}{}", document::<Gadget>("g")), "Add \"other.example.com\" to its `groups`"),
        (new.replace("ConfigMap", "Configmap"), "is of a kind that this cluster does not serve in \"v1\""),
        (new.replace("name:", "generateName:"), "has no name"),
        (
            "# nothing\n---\n".into(),
            "the YAML has no objects. If that is meant, start from `Manifests::none()`",
        ),
    ];
    for (yaml, expected) in cases {
        let message = site.install(&yaml).await;
        assert!(
            message.contains(expected) && message.ends_with("Nothing was applied or pruned"),
            "{message}"
        );
    }
    assert_eq!((site.writes_of::<ConfigMap>(), site.lines_with("hunter2").len()), (1, 0));
    assert_eq!(site.install("none").await, "");
    assert_eq!(site.list::<ConfigMap>().await.unwrap(), []);
}

#[tokio::test]
async fn a_failed_write_holds_back_the_later_stages_and_all_pruning() {
    let site = Site::new().await;
    let _operator = site.start::<Installer>().await;
    site.install(&document::<ConfigMap>("old")).await;
    let yaml =
        [document::<ConfigMap>("Bad"), document::<Secret>("good"), format!("---\n{}", deployment(json!({})))];
    let unquoted = format!("{}stringData: {{pin: 839201}}", document::<Secret>("pin"));
    assert!(
        site.install(&unquoted).await.contains("has a value for \"pin\" that is no string. Put it in quotes")
    );
    assert!(site.install(&yaml.concat()).await.contains("ConfigMap default/Bad"));
    assert!(site.has::<ConfigMap>("old").await.unwrap() && site.has::<Secret>("good").await.unwrap());
    assert_eq!(site.writes_of::<Deployment>(), 0);
}

#[tokio::test]
async fn a_kind_that_the_field_no_longer_states_is_reported_blocks_nothing_and_is_pruned_once_it_is_retired()
{
    let site = Site::new().await;
    site.put(object::<Namespace>(json!({"metadata": {"name": "other"}}))).await;
    let operator = site.start::<Installer>().await;
    let elsewhere = |document: String| format!("{document}  namespace: other\n");
    for name in ["a", "b"] {
        site.widget(name, &[document::<ConfigMap>(name), document::<Secret>(name)].map(elsewhere).concat())
            .await;
    }
    site.settle().await.unwrap();
    operator.stop().await.unwrap();

    site.widget("a", &elsewhere(document::<ConfigMap>("a"))).await;
    site.delete("b").await;
    let operator = site.start::<ConfigsOnly>().await;
    site.wait_until_gone::<Widget>("b").await.unwrap();
    assert_eq!(site.ready_message().await, "");
    let notes =
        Vec::from_iter(site.events("LeftoverChildren").await.into_iter().filter_map(|event| event.message));
    assert!(
        notes.len() == 2 && notes.iter().all(|note| note.contains("may have secrets left over")),
        "{notes:?}"
    );
    assert!(!site.has::<ConfigMap>("other/b").await.unwrap() && site.has::<Secret>("other/a").await.unwrap());

    let operator = site.restart::<SecretsRetired>(operator).await;
    assert!(!site.has::<Secret>("other/a").await.unwrap());
    let requests = Vec::from_iter(
        site.requests(Requests::all().of::<Secret>().by(&operator)).iter().map(|request| request.verb()),
    );
    assert_eq!(requests, [Verb::List, Verb::Delete]);
}

#[tokio::test]
async fn a_retained_object_keeps_its_namespace_and_its_crd() {
    let site = Site::new().await;
    let _operator = site.start::<Installer>().await;
    site.install(
        &LAMPS.replace("  name: porch\n", "  name: porch\n  annotations: {operator-core/retain: 'true'}\n"),
    )
    .await;
    // They stay retained when the set no longer has the object.
    site.install(&lamps_without("Lamp")).await;
    site.delete("a").await;
    site.wait_until_gone::<Widget>("a").await.unwrap();
    let deleted = site.written(Verb::Delete);
    assert!(
        deleted.len() == 6 && deleted.iter().all(|resource| !["lamps", "namespaces"].contains(&&**resource)),
        "{deleted:?}"
    );
    assert!(site.has::<CustomResourceDefinition>("lamps.lamps.example.com").await.unwrap());
}

#[tokio::test]
async fn pruning_spares_what_holds_a_wanted_object_and_keeps_the_controller_until_its_kind_is_gone() {
    let site = Site::new().await;
    let _operator = site.start::<Installer>().await;
    site.install(&lamps_without("ValidatingWebhookConfiguration")).await;
    site.make_ready::<Deployment>("lamps/controller").await.unwrap();
    let dropped = ["Namespace", "CustomResourceDefinition", "ValidatingWebhookConfiguration"];
    let is_kept = |text: &&str| dropped.iter().all(|kind| !text.contains(&format!("\nkind: {kind}\n")));
    assert_eq!(site.install(&Vec::from_iter(LAMPS.split("---\n").filter(is_kept)).join("---\n")).await, "");
    assert_eq!(site.written(Verb::Delete), [""; 0]);

    let metadata =
        json!({"name": "users", "namespace": "lamps", "finalizers": ["lamps.example.com/switch-off"]});
    site.put(json!({"apiVersion": "lamps.example.com/v1", "kind": "Lamp", "metadata": metadata})).await;
    assert_eq!(site.install("none").await, LAMP_IS_GOING);
    site.finalize_lamp("porch").await;
    assert!(site.ready_message().await.starts_with("waiting for CustomResourceDefinition lamps.lamps"));
    assert_eq!(site.written(Verb::Delete), ["lamps", "customresourcedefinitions"]);
    site.finalize_lamp("users").await;
    site.wait_until_gone::<Deployment>("lamps/controller").await.unwrap();
}

/// Installs the add-on for a cluster-scoped owner, whose children could all have owner references.
#[derive(Controller)]
struct ShelfInstaller(
    #[handle(
        kinds = ["namespaces", "configmaps", "secrets", "deployments.apps"],
        groups = ["lamps.example.com", "rbac.authorization.k8s.io", "apiextensions.k8s.io"],
        escalate
    )]
    OwnedSet,
);

#[hooks]
impl ShelfInstaller {
    #[reconcile]
    async fn install(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        self.0.apply_only(cx, shelf, lamps_without("ValidatingWebhookConfiguration")).await?;
        Ok(())
    }
}

#[tokio::test]
async fn the_garbage_collector_neither_deletes_an_add_ons_controller_early_nor_hides_that_it_was_orphaned() {
    let site = Site::with_kinds(local().garbage_collection(true)).await;
    let operator = site.start::<ShelfInstaller>().await;
    site.put(Shelf::with("top", "")).await;
    site.settle().await.unwrap();
    operator.stop().await.unwrap();
    site.api::<Shelf>().delete("top", &DeleteParams::orphan()).await.unwrap();
    site.wait_for("top", |shelf: &Shelf| shelf.finalizers().len() == 1).await.unwrap();
    let _operator = site.start::<ShelfInstaller>().await;
    site.wait_until_gone::<Shelf>("top").await.unwrap();
    assert_eq!(site.written(Verb::Delete), [""; 0]);

    site.put(Shelf::with("top", "")).await;
    site.settle().await.unwrap();
    let controller = site.get::<Deployment>("lamps/controller").await.unwrap();
    assert_eq!(controller.owner_references(), []);
    site.api::<Shelf>().delete("top", &DeleteParams::foreground()).await.unwrap();
    let is_deleting = async || site.lamps().get("porch").await.unwrap().meta().deletion_timestamp.is_some();
    until("the Lamp is being deleted", is_deleting).await;
    assert_eq!(site.get::<Deployment>("lamps/controller").await.unwrap(), controller);
    site.finalize_lamp("porch").await;
    site.wait_until_gone::<Deployment>("lamps/controller").await.unwrap();
}

#[tokio::test]
async fn what_another_program_fills_in_is_left_to_it_and_a_job_does_not_expire() {
    let site = Site::new().await;
    let _operator = site.start::<Placeholders>().await;
    let webhook =
        LAMPS.split("---\n").next().unwrap().replace("      url:", "      caBundle: Cg==\n      url:");
    let secret = format!("{}data: {{tls.crt: '', note: b3Vycw==}}\n", document::<Secret>("a"));
    let rule = "aggregationRule: {clusterRoleSelectors: [{matchLabels: {a: b}}]}\nrules: []\n";
    let job = with(crate::steps::job(), json!({"spec": {"ttlSecondsAfterFinished": 0}}));
    site.install(&format!("{webhook}{secret}{}{rule}---\n{job}", document::<ClusterRole>("a"))).await;
    assert_eq!(site.stored::<Job>().await["spec"].get("ttlSecondsAfterFinished"), None);

    let injected =
        json!({"webhooks": [{"name": "check.lamps.example.com", "clientConfig": {"caBundle": "Y2E="}}]});
    let webhooks = site.api::<ValidatingWebhookConfiguration>();
    webhooks.patch("lamps", &by("injector"), &Patch::Strategic(injected)).await.unwrap();
    let rules = json!({"rules": [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}]});
    site.api::<ClusterRole>().patch("a", &by("aggregator"), &Patch::Merge(rules)).await.unwrap();
    site.edit::<Secret>(Patch::Merge(json!({"data": {"tls.crt": "Y3J0", "note": "dGhlaXJz"}}))).await;
    site.settle().await.unwrap();
    assert_eq!(site.stored::<Secret>().await["data"], json!({"tls.crt": "Y3J0", "note": "b3Vycw=="}));
    assert_eq!(
        json!(webhooks.get("lamps").await.unwrap())["webhooks"][0]["clientConfig"]["caBundle"],
        "Y2E="
    );
    assert_eq!(site.writes_of::<ClusterRole>(), 1);
}

/// A later release of `Unsplit`, which has moved its Secrets into a second set behind a wait.
#[derive(Controller)]
#[controller(name = "installer")]
struct Split {
    #[handle(kinds = ["configmaps"])]
    first: OwnedSet,
    #[handle(kinds = ["secrets"])]
    second: OwnedSet,
}

#[hooks]
impl Split {
    #[reconcile]
    async fn install(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let renamed = Manifests::from(document::<ConfigMap>("old"))
            .edit(|object| object["metadata"]["name"] = json!("new"));
        self.first.apply_only(cx, widget, renamed).await?;
        if widget.spec.value != "go on" {
            return Err(Error::waiting("the test"));
        }
        self.second.apply_only(cx, widget, document::<Secret>("moved")).await?;
        Ok(())
    }
}

#[derive(Controller)]
#[controller(name = "installer")]
struct Unsplit {
    #[handle(kinds = ["configmaps", "secrets"])]
    first: OwnedSet,
}

#[hooks]
impl Unsplit {
    #[reconcile]
    async fn install(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let both = [document::<ConfigMap>("old"), document::<Secret>("moved")];
        self.first.apply_only(cx, widget, both.concat()).await?;
        Ok(())
    }
}

#[tokio::test]
async fn an_object_that_moves_to_a_set_behind_a_wait_is_kept() {
    let site = Site::new().await;
    site.widget("a", "").await;
    let operator = site.start::<Unsplit>().await;
    site.settle().await.unwrap();
    let _operator = site.restart::<Split>(operator).await;
    assert!(site.has::<ConfigMap>("new").await.unwrap());
    assert_eq!(site.written(Verb::Delete), ["configmaps"]);
    site.widget("a", "go on").await;
    site.settle().await.unwrap();
    assert_eq!(site.written(Verb::Delete), ["configmaps"]);
}

/// Installs two sets of objects through one field, with a wait between them, beside a typed field of the same kind.
#[derive(Controller)]
struct TwoSteps {
    #[handle(kinds = ["configmaps", "secrets"])]
    set: OwnedSet,
    configs: Owned<ConfigMap>,
}

#[hooks]
impl TwoSteps {
    #[reconcile]
    async fn install(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.configs.apply_only(cx, widget, [config_map("typed", &[])]).await?;
        if widget.spec.value == "typed only" {
            return Ok(());
        }
        self.set.apply_only(cx, widget, document::<ConfigMap>("first")).await?;
        let second = [document::<ConfigMap>("second"), document::<Secret>("second")].concat();
        match &*widget.spec.value {
            "wait" => return Err(Error::waiting("the test")),
            "ignore an error" => drop(self.set.apply_only(cx, widget, "{").await),
            "first only" => {}
            _ => drop(self.set.apply_only(cx, widget, second).await?),
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_step_that_is_not_reached_or_fails_loses_no_object_of_a_set() {
    let site = Site::new().await;
    let _operator = site.start::<TwoSteps>().await;
    for value in ["all", "wait", "ignore an error", "typed only", "all", "first only"] {
        assert_eq!(site.written(Verb::Delete), [""; 0], "before {value}");
        site.widget("a", value).await;
        site.settle().await.unwrap();
    }
    assert_eq!(site.written(Verb::Delete), ["configmaps", "secrets"]);
    assert_eq!(site.list::<ConfigMap>().await.unwrap().len(), 2);
}
