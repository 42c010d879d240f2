//! The faults that are off unless a test asks for them.

use operator_testing::Simulation;

use super::bugs::paint_twice;
use crate::{kinds::*, planted::anything_goes};

/// Writes each Order's item into a ConfigMap, with no guard against an older write that lands later.
#[derive(Controller)]
struct Scribe(#[handle(verbs = [create, patch])] Raw<ConfigMap>);

#[hooks]
impl Scribe {
    #[reconcile]
    async fn copy(&self, cx: &Cx, order: &Order) -> Result<()> {
        let text = format!("{:05}", cx.fencing_token().unwrap());
        let (pages, apply) =
            (self.0.namespaced(cx, "default"), kube::api::PatchParams::apply("scribe").force());
        pages
            .patch(&order.name_any(), &apply, &kube::api::Patch::Apply(page(&order.name_any(), &text)))
            .await?;
        Ok(())
    }
}

#[tokio::test]
async fn a_write_lands_after_its_term_only_if_the_test_asks_for_that() {
    let tokens_never_fall = |state: &State| {
        let [before, now] =
            [state.before().get("a"), state.get("a")].map(|page| page.map(|page| text_of(&page).to_owned()));
        assert!(now >= before, "an older term has written");
    };
    let scenario = async |cluster: &Cluster| {
        cluster.apply(&order("a", "")).await?;
        cluster.settle().await
    };
    let simulation = Simulation::on(cluster().second_pass(false).operator(operator::<Scribe>));
    simulation.clone().sample(40, 0).run(tokens_never_fall, scenario).await.unwrap();
    let report = simulation.beyond_guarantees().sample(500, 0).run(tokens_never_fall, scenario).await;
    assert_has(report, &["an older term has written", "overdue-request@w"]);
}

#[tokio::test]
async fn a_wrapped_call_is_made_after_its_term_only_if_the_test_asks_for_that() {
    let scenario = async |cluster: &Cluster| paint_twice(cluster, false).await;
    let report =
        Simulation::on(cluster()).beyond_guarantees().sample(500, 0).run(anything_goes, scenario).await;
    assert_has(report, &["between its check of the lock and `call outside: paint`"]);
}
