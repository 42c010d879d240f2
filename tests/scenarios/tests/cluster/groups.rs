//! When a `#[reconcile_all]` hook runs for a group of objects, and which members the hook is given.

use std::time::{Duration, Instant};

use crate::support::*;

fn shelves_of(widget: &Widget) -> Vec<Key<Shelf>> {
    widget.spec.shelves.iter().map(Key::cluster).collect()
}

fn names<G: operator_core::GroupKey>(group: &Group<Widget, G>) -> String {
    group
        .iter()
        .map(|widget| format!("{}={}", widget.name_any(), widget.spec.value))
        .collect::<Vec<_>>()
        .join(",")
}

#[derive(Controller)]
struct ByShelf(Given<Journal>);

#[hooks]
impl ByShelf {
    #[reconcile_all(group_by = shelves_of, debounce = "20ms")]
    async fn shelf(&self, _: &Cx, group: &Group<Widget, Key<Shelf>>) -> Result<()> {
        self.0.note(format!("{} [{}]", group.key(), names(group)));
        Ok(())
    }

    #[reconcile_all(group_by = |widget| widget.spec.size, debounce = "20ms")]
    async fn size(&self, _: &Cx, group: &Group<Widget, u32>) -> Result<()> {
        self.0.note(format!("size {} [{}]", group.key(), names(group)));
        Ok(())
    }
}

#[tokio::test]
async fn a_group_runs_once_at_start_up_with_its_members_in_order_even_if_it_has_none() {
    let site = Site::new().await;
    site.put(Shelf::with("bare", "")).await;
    for (name, shelves) in [("c", &["top"][..]), ("a", &["top", "low"]), ("b", &["top"]), ("d", &[])] {
        site.put(Widget::with(name, "1").on(shelves)).await;
    }
    site.start::<ByShelf>().await;
    site.journal.has_many("", 3).await;
    site.put(Shelf::with("new", "")).await;
    site.journal.has("new").await;
    let mut runs = site.journal.entries("");
    runs.sort();
    assert_eq!(runs, ["bare []", "low [a=1]", "new []", "top [a=1,b=1,c=1]"]);
}

#[tokio::test]
async fn a_moved_member_wakes_both_groups_and_an_emptied_group_still_runs() {
    let site = Site::new().await;
    site.put(Widget::with("a", "1").on(&["top"])).await;
    site.put(Widget::with("b", "1").on(&["side"])).await;
    site.start::<ByShelf>().await;
    site.journal.has("top [a=1]").await;
    site.put(Widget::with("a", "1").on(&["low"])).await;
    site.journal.has("top []").await;
    site.journal.has("low [a=1]").await;

    site.patch("a", json!({"spec": {"size": 7}})).await;
    site.journal.has("size 7 [a=1]").await;
    site.delete("a").await;
    site.journal.has("size 7 []").await;
    site.journal.has("low []").await;
    assert_eq!(site.journal.entries("side").len(), 1);
}

const DEBOUNCE: Duration = Duration::from_millis(200);

#[derive(Controller)]
struct Everything(Given<Journal>);

#[hooks]
impl Everything {
    #[reconcile_all(debounce = DEBOUNCE, max_wait = "1s")]
    async fn bounded(&self, _: &Cx, group: &Group<Widget>) -> Result<()> {
        self.0.note(format!("bounded [{}]", names(group)));
        Ok(())
    }

    /// The debounce is so long that no pause of a loaded machine can make this hook run early.
    #[reconcile_all(debounce = "10m", max_wait = "10m")]
    async fn unhurried(&self, _: &Cx, group: &Group<Widget>) -> Result<()> {
        self.0.note(format!("unhurried [{}]", names(group)));
        Ok(())
    }
}

#[tokio::test]
async fn a_change_waits_for_the_debounce_but_the_first_pass_does_not() {
    let site = Site::new().await;
    site.start::<Everything>().await;
    site.journal.has("unhurried []").await;
    site.journal.has("bounded []").await;
    let changed = Instant::now();
    site.widget("a", "1").await;
    site.journal.has("bounded [a=1]").await;
    assert!(site.journal.times("bounded [a=1]")[0] - changed >= DEBOUNCE);
    assert_eq!(site.journal.entries("unhurried").len(), 1);
}

/// This test checks `max_wait` only roughly. A property test of the queue checks it to the millisecond.
#[tokio::test]
async fn a_group_that_is_never_quiet_still_runs_and_its_last_state_lands() {
    let site = Site::new().await;
    site.start::<Everything>().await;
    site.journal.has("bounded []").await;
    let (mut changes, mut pace) = (0, tokio::time::interval(Duration::from_millis(50)));
    while site.journal.entries("bounded").len() < 4 {
        changes += 1;
        assert!(changes <= 300, "five times `max_wait` has passed for each run");
        pace.tick().await;
        site.widget("a", &changes.to_string()).await;
    }
    site.journal.has(&format!("bounded [a={changes}]")).await;
}
