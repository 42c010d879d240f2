//! A leader that thaws has lost the lock before any of its tasks has noticed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use operator_core::prelude::*;
use operator_scenarios::{Widget, WidgetStatus};
use operator_testing::{Cluster, Simulation};

/// Counts the runs that begin without the lock.
#[derive(Controller)]
struct Counter(StatusWriter<Widget>, Given<Arc<AtomicUsize>>);

#[hooks]
impl Counter {
    #[reconcile]
    async fn count(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.1.fetch_add(usize::from(!cx.holds_lock()), Relaxed);
        cx.rerun_after(Duration::from_secs(5));
        Ok(self.0.set(cx, widget, WidgetStatus::seen("yes")).await?)
    }
}

#[tokio::test]
async fn no_key_is_taken_from_its_queue_once_the_lock_has_expired() -> operator_testing::Result {
    let scenario = async |cluster: &Cluster| {
        let late_runs = Arc::<AtomicUsize>::default();
        let given = late_runs.clone();
        cluster.run(move || Operator::new("test").controller::<Counter>().given(given.clone())).await?;
        cluster.apply(&Widget::with("a", "red")).await?;
        tokio::time::sleep(Duration::from_secs(31)).await;
        cluster.settle().await?;
        assert_eq!(late_runs.load(Relaxed), 0);
        Ok(())
    };
    let simulation = Simulation::on(Cluster::builder().crd::<Widget>());
    // The seed decides how long the freeze lasts, and which task runs first after it.
    for seed in 0..60 {
        simulation.clone().only(format!("{seed} freeze@w1")).run(|_| {}, scenario).await?;
    }
    Ok(())
}
