//! Calls to outside systems: what a test sees of them, and the faults that it can inject into them.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::kinds::*;

/// The parcels that an outside system has been asked to ship.
type Carrier = Arc<Mutex<Vec<String>>>;

/// Ships each Order and then records that. It has the bug of shipping again if the record is not written.
#[derive(Controller)]
struct Shipper(Given<Carrier>, StatusWriter<Order>);

#[hooks]
impl Shipper {
    #[reconcile]
    async fn ship(&self, cx: &Cx, order: &Order) -> Result<()> {
        if order.answer().is_none() {
            let call = async {
                self.0.lock().push(order.name_any());
                if order.spec.item == "piano" { Err("too heavy") } else { Ok(()) }
            };
            cx.outside("ship parcel", call).await?;
        }
        Ok(self.1.set(cx, order, answer("shipped")).await?)
    }
}

fn shipper(carrier: &Carrier) -> impl Fn() -> Operator + Send + Sync + 'static {
    let carrier = carrier.clone();
    move || operator::<Shipper>().given(carrier.clone())
}

#[test]
fn a_call_is_recorded_and_names_itself_in_its_error() -> Outcome {
    let mut harness = Harness::new(shipper(&Carrier::default()))?;
    harness.apply_all([order("a", "apple"), order("b", "piano")])?;
    assert_eq!(harness.reconcile::<Order>("a")?.calls(), ["ship parcel"]);
    assert_has(harness.reconcile::<Order>("b"), &["ship parcel: too heavy"]);
    Ok(())
}

#[test]
fn a_refused_call_is_not_made_and_a_call_whose_reply_is_lost_is() -> Outcome {
    let carrier = Carrier::default();
    let mut harness = Harness::new(shipper(&carrier))?;
    harness.apply(&order("a", "apple"))?;
    for (fault, shipped) in [(Fault::Refuse(503), 0), (Fault::LoseReply, 1)] {
        let _fault = harness.inject_once(Requests::outside().named("ship parcel"), fault);
        assert_has(harness.reconcile::<Order>("a"), &["ship parcel: ", "injected by the test"]);
        assert_eq!(carrier.lock().len(), shipped);
    }
    Ok(())
}

#[tokio::test]
async fn a_sweep_and_a_simulation_find_a_call_that_a_crash_repeats() -> Outcome {
    let scenario = async |cluster: &Cluster| {
        let carrier = Carrier::default();
        cluster.run(shipper(&carrier)).await?;
        cluster.apply(&order("a", "apple")).await?;
        cluster.settle().await?;
        assert_eq!(carrier.lock().len(), 1, "it is shipped twice");
        Ok(())
    };
    assert_has(
        operator_testing::Simulation::on(cluster()).run(|_| {}, scenario).await,
        &["it is shipped twice"],
    );
    assert_has(
        Sweep::on(cluster()).run(|_| {}, scenario).await,
        &["the case `crash-after create outside ship-parcel 1`", "it is shipped twice"],
    );
    Ok(())
}
