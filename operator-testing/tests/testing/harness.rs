//! The harness, which needs no cluster.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use k8s_openapi::{api::authorization::v1::SelfSubjectAccessReview, jiff::Timestamp};
use operator_core::Cause;

use crate::kinds::*;

const MINUTE: Duration = Duration::from_mins(1);

#[derive(Controller)]
struct Librarian {
    pages: Cache<ConfigMap>,
    events: Events,
    status: StatusWriter<Order>,
}

#[hooks]
impl Librarian {
    #[on_init]
    async fn count(&self, cx: &Cx) -> Result<u64> {
        self.pages.list(cx).all()?;
        cx.fencing_token().ok_or("no token".into())
    }

    #[reconcile]
    async fn look_up(&self, cx: &Cx, order: &Order, token: &u64) -> Result<()> {
        let Some(found) = self.pages.get(cx, Key::beside(order, &order.spec.item))? else {
            self.events.warning(cx, order, "NotFound", "There is no such page.");
            cx.wait_for("delivery");
            cx.rerun_after(MINUTE);
            return Ok(());
        };
        Ok(self.status.set(cx, order, answer(format!("{} in term {token}", text_of(&found)))).await?)
    }

    #[on_gone]
    async fn forget(&self, cx: &Cx, _: &Gone<Order>) -> Result<()> {
        cx.notify_one("delivery");
        Ok(())
    }

    #[reconcile_all(group_by = |order: &Order| order.spec.item.clone(), debounce = "30s")]
    async fn tally(&self, cx: &Cx, orders: &Group<Order, String>) -> Result<()> {
        self.pages.get_live(cx, Key::new("default", format!("{}-of-{}", orders.len(), orders.key()))).await?;
        Ok(())
    }
}

#[test]
fn each_step_runs_only_what_it_names_and_tells_what_was_read_written_and_scheduled() -> Outcome {
    let mut harness = Harness::new(operator::<Librarian>)?;
    harness.apply_all([order("a", "atlas"), order("b", "atlas")])?;
    let init = harness.init()?;
    assert_eq!((init.reads(), init.keys()), (vec!["ConfigMap *"], vec![]));

    let missing = harness.reconcile::<Order>("a")?;
    assert_eq!((missing.keys(), missing.causes()), (vec!["Order default/a"], vec![&Cause::FirstPass]));
    assert_eq!((missing.reads(), missing.writes()), (vec!["ConfigMap default/atlas"], vec![]));
    assert_eq!((missing.waits(), missing.timers()), (vec!["delivery"], vec![MINUTE]));
    assert_eq!(missing.events(), ["Warning NotFound on Order default/a"]);

    harness.apply(&page("atlas", "maps"))?;
    let found = harness.reconcile::<Order>("default/a")?;
    assert_eq!((found.writes(), found.timers()), (vec!["set the status of Order default/a"], vec![]));
    assert_eq!(found.written::<Order>()[0].answer(), Some("maps in term 1"));
    assert_eq!(harness.get::<Order>("b")?.answer(), None);
    assert_eq!(harness.reconcile::<Order>("a")?.writes(), [""; 0]);

    let group = harness.reconcile_all::<Order, _>(&"atlas".to_owned())?;
    assert_eq!(
        (group.keys(), group.reads()),
        (vec![r#"Order * by "atlas""#], vec!["ConfigMap default/2-of-atlas live"])
    );
    harness.delete::<Order>("a")?;
    assert_eq!(harness.reconcile::<Order>("a")?.notices(), ["delivery"]);
    Ok(())
}

#[tokio::test]
async fn time_passes_exactly_as_asked_even_from_an_async_test() -> Outcome {
    let mut harness = Harness::new(operator::<Librarian>)?;
    harness.apply(&order("a", "atlas"))?;
    let began = harness.now();
    harness.settle()?;
    assert_eq!(harness.now(), began);
    assert_eq!(harness.advance(MINUTE - Duration::from_millis(1))?.keys(), [""; 0]);
    assert_eq!(harness.advance(Duration::from_millis(1))?.causes(), [&Cause::Timer]);
    assert_eq!(harness.advance(MINUTE * 200)?.keys().len(), 200, "a timer is no loop");

    harness.apply(&order("b", "bible"))?;
    let woken = harness.settle()?;
    assert_eq!(woken.keys(), ["Order default/b", r#"Order * by "bible""#]);
    assert_eq!(harness.now(), began + MINUTE * 201 + Duration::from_secs(30), "the debounce is waited out");
    Ok(())
}

/// Writes the current time into each Order's status once a month.
#[derive(Controller)]
struct Stamper(StatusWriter<Order>);

#[hooks]
impl Stamper {
    #[reconcile]
    async fn stamp(&self, cx: &Cx, order: &Order) -> Result<()> {
        let month = Duration::from_hours(30 * 24);
        let mut due =
            order.answer().map_or(Ok(cx.now()), |last| last.parse().map(|last: Timestamp| last + month))?;
        if due <= cx.now() {
            self.0.set(cx, order, answer(cx.now())).await?;
            due = cx.now() + month;
        }
        cx.rerun_after(due.duration_since(cx.now()).unsigned_abs());
        Ok(())
    }
}

#[test]
fn a_failover_keeps_the_objects_and_the_clock_and_loses_the_state_and_the_timers() -> Outcome {
    let mut harness = Harness::new(|| operator::<Stamper>().controller::<Clerkless>())?;
    let day = Duration::from_hours(24);
    harness.apply(&order("a", ""))?;
    harness.settle()?;
    harness.advance(day * 29)?;
    assert_eq!(harness.fail_over()?.of("on_init").reads(), ["Order *"]);
    assert_eq!(harness.settle()?.timers(), [day]);
    assert_eq!(harness.advance(day)?.written::<Order>()[0].answer(), Some(&*harness.now().to_string()));

    let mut harness = Harness::new(operator::<Librarian>)?;
    harness.apply(&page("atlas", "maps")).and(harness.apply(&order("a", "atlas")))?;
    harness.settle()?;
    harness.fail_over()?;
    assert_eq!(harness.settle()?.written::<Order>()[0].answer(), Some("maps in term 2"));
    Ok(())
}

#[derive(Controller)]
struct Clerkless(Cache<Order>);

#[hooks]
impl Clerkless {
    #[on_init]
    async fn look(&self, cx: &Cx) -> Result<usize> {
        Ok(self.0.list(cx).len())
    }
}

/// Keeps one child ConfigMap for each word of the Order's item, and takes 20 seconds to finalize an Order.
#[derive(Controller)]
struct Parent {
    #[handle(labels = "ours")]
    children: Owned<ConfigMap>,
    status: StatusWriter<Order>,
}

#[hooks]
impl Parent {
    #[reconcile(error_condition = "Sound")]
    async fn keep(&self, cx: &Cx, order: &Order) -> Result<()> {
        let children = order.spec.item.split_whitespace().map(|word| {
            let mut child = page(word, "");
            child.labels_mut().insert("ours".into(), String::new());
            child
                .annotations_mut()
                .extend((order.spec.item.len() > 1).then(|| ("siblings".into(), "yes".into())));
            child
        });
        self.children.apply_only(cx, order, children).await?;
        let conditions = Conditions::new().with("Ready", true, "Kept", "");
        Ok(self.status.set(cx, order, OrderStatus { answer: None, conditions }).await?)
    }

    #[finalize("test.example.com/slow")]
    async fn linger(&self, _: &Cx, _: &Order) -> Result<Cleanup> {
        tokio::time::sleep(Duration::from_secs(20)).await;
        Ok(Cleanup::Done)
    }
}

/// Runs the same steps on the harness and on a real API server, which must agree on the result of every write.
#[tokio::test]
async fn writes_show_in_the_objects_as_they_do_on_a_real_api_server() -> Outcome {
    let (cluster, mut harness) =
        (Cluster::start(operator::<Parent>).await?, Harness::new(operator::<Parent>)?);
    let mut foreign = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "x", "annotations": {"theirs": "1"}}});
    let mut steps = vec![json!(order("a", "x y")), foreign.clone(), json!(order("a", "x"))];
    foreign["data"] = json!({"text": "drift"});
    steps.extend([foreign, json!(order("a", ""))]);
    let brief = |mut object: serde_json::Value| {
        let metadata = object["metadata"].take();
        let conditions = object["status"]["conditions"].as_array().cloned().unwrap_or_default();
        let conditions =
            Vec::from_iter(conditions.iter().map(|found| {
                [&found["type"], &found["status"], &found["observedGeneration"]].map(Clone::clone)
            }));
        json!([
            metadata["name"],
            metadata["labels"],
            metadata["annotations"],
            metadata["finalizers"],
            object["data"],
            conditions
        ])
    };
    for step in steps {
        cluster.apply(&step).await.and(harness.apply(&step))?;
        cluster.settle().await.and(harness.settle())?;
        let writes = [cluster.requests(Requests::writes()), harness.requests(Requests::writes())];
        let [real, recorded] = writes.map(|writes| Vec::from_iter(writes.iter().map(ToString::to_string)));
        assert_eq!(real, recorded);
        let real = (cluster.list::<ConfigMap>().await?, cluster.get::<Order>("a").await?);
        let [real, recorded] = [real, (harness.list()?, harness.get("a")?)].map(|(pages, order)| {
            Vec::from_iter(pages.iter().map(|page| json!(page)).chain([json!(order)]).map(brief))
        });
        assert_eq!(real, recorded);
    }
    assert_eq!(cluster.count(Requests::writes()), 10);

    let began = harness.now();
    harness.delete::<Order>("a")?;
    assert!(harness.has::<Order>("a"));
    harness.settle()?;
    assert_eq!((harness.has::<Order>("a"), harness.now()), (false, began + Duration::from_secs(20)));
    Ok(())
}

#[test]
fn a_run_that_fails_is_an_error_and_faults_can_make_one_fail() -> Outcome {
    let mut harness = Harness::new(operator::<Clerk>)?;
    harness.apply(&order("a", "apple"))?;
    let _refused = harness.inject_once(Requests::writes().of::<Order>(), Fault::Refuse(422));
    assert_has(
        harness.reconcile::<Order>("a"),
        &["a hook failed", "cannot set the status of Order default/a", "injected"],
    );
    assert_eq!(harness.last_runs().timers(), [Duration::from_millis(5)]);

    let _lost = harness.inject_once(Requests::writes(), Fault::LoseReply);
    let retries = harness.settle()?;
    assert_eq!((retries.keys().len(), retries.errors().len()), (2, 1));
    assert_eq!((retries.writes().len(), harness.get::<Order>("a")?.answer()), (1, Some("apple")));
    Ok(())
}

#[test]
fn settling_cuts_backoffs_short_and_fails_for_a_loop_a_needless_write_or_a_lasting_error() -> Outcome {
    let settled = |item: &str, second_pass: bool| {
        let mut harness = Harness::new(operator::<Rogue>)?.second_pass(second_pass);
        let began = harness.now();
        harness.apply(&order("a", item))?;
        harness.settle().map(|runs| (runs.keys().len(), harness.now() == began))
    };
    assert_eq!((settled("hiccup", true)?, settled("dice", false)?), ((3, true), (1, true)));
    assert_has(settled("dice", true), &["a second pass wrote", "- apply ConfigMap default/dice"]);
    assert_has(
        settled("echo", true),
        &["loops", "`rogue` ran 100 times for Order default/a", "outside trigger"],
    );
    assert_has(settled("spin", true), &["loops", "timer"]);
    assert_has(
        settled("failure", true),
        &["does not settle", "rogue, Order default/a", "the warehouse is on fire"],
    );
    assert_has(settled("fatal", true), &["the operator has stopped", "the licence has run out"]);
    Ok(())
}

#[derive(Controller)]
struct Networked(Given<Arc<AtomicU32>>);

#[hooks]
impl Networked {
    #[on_init]
    async fn warm_up(&self, _: &Cx) -> Result<()> {
        if self.0.fetch_add(1, SeqCst) == 0 { Err("it is too early".into()) } else { Ok(()) }
    }

    #[reconcile]
    async fn listen(&self, _: &Cx, _: &Order) -> Result<()> {
        Ok(tokio::net::TcpListener::bind("127.0.0.1:0").await.map(drop)?)
    }
}

#[test]
fn a_mistake_in_a_test_is_named_with_its_remedy() -> Outcome {
    assert_has(Harness::new(|| Operator::new("Shop")), &["cannot be called \"Shop\"", "has no controller"]);
    assert_has(Harness::new(operator::<Networked>)?.init(), &["Pass one to `Operator::given`"]);

    let mut harness = Harness::new(|| operator::<Networked>().given(Arc::new(AtomicU32::new(0))))?;
    assert_has(harness.init(), &["`on_init` failed: it is too early"]);
    harness.init()?;
    assert_has(harness.reconcile::<Order>("typo"), &["there is no Order default/typo, nor any"]);
    assert_has(harness.apply(&json!({"kind": "Order"})), &["needs `apiVersion`"]);
    harness
        .apply(&order("a", ""))
        .and(harness.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}})))?;
    assert_has(harness.reconcile::<Secret>("s"), &["`on_gone` hook for Secret"]);
    assert_has(harness.reconcile_all::<Order, ()>(&()), &["a hook for a `Group<Order, ()>`"]);
    assert_has(harness.reconcile::<Order>("a"), &["cannot open a socket in a harness"]);
    Ok(())
}

#[test]
fn settling_waits_for_a_late_watch_and_puts_off_no_timer() -> Outcome {
    let mut harness = Harness::new(operator::<Librarian>)?;
    harness.init()?;
    let lag = harness.inject(Requests::watches(), Fault::DelayReply(Duration::from_secs(5)));
    harness.apply(&order("a", "atlas"))?;
    assert_eq!(harness.settle()?.of("Order default/a").timers(), [MINUTE]);
    drop(lag);

    // While settling, the harness waited out the group's debounce, which used up half of the timer's minute.
    assert_eq!(harness.advance(MINUTE / 2 - Duration::from_secs(1))?.keys(), [""; 0]);
    harness.settle()?;
    assert_eq!(harness.advance(Duration::from_secs(1))?.causes(), [&Cause::Timer]);
    Ok(())
}

/// Copies each ConfigMap, including the copies. Sends an access review and a dry run before each copy.
#[derive(Controller)]
struct Copier {
    pages: Writer<ConfigMap>,
    #[handle(verbs = [create])]
    reviews: Raw<SelfSubjectAccessReview>,
    #[handle(verbs = [create])]
    trials: Raw<ConfigMap>,
}

#[hooks]
impl Copier {
    #[reconcile]
    async fn copy(&self, cx: &Cx, original: &ConfigMap) -> Result<()> {
        let mut copy = page(&format!("copy-{}", original.uid().unwrap()), "");
        copy.metadata.namespace = original.namespace();
        self.reviews.all(cx).create(&Default::default(), &SelfSubjectAccessReview::default()).await?;
        let dry_run = kube::api::PostParams { dry_run: true, ..Default::default() };
        self.trials.namespaced(cx, "default").create(&dry_run, &copy).await?;
        if text_of(original).is_empty() {
            self.pages.apply(cx, copy).await?;
        }
        Ok(())
    }
}

#[test]
fn reviews_and_dry_runs_are_no_writes_and_a_loop_through_ever_new_objects_is_found() -> Outcome {
    let mut harness = Harness::new(operator::<Copier>)?;
    harness.apply(&page("original", "do not copy"))?;
    assert_eq!((harness.settle()?.reads().len(), harness.requests(Requests::writes()).len()), (2, 0));
    assert_eq!(harness.list::<ConfigMap>()?.len(), 1);

    harness.apply(&page("original", ""))?;
    assert_has(harness.settle(), &["loops", "ever for new keys"]);
    Ok(())
}

#[test]
fn a_secrets_string_data_shows_as_its_data() -> Outcome {
    let mut harness = Harness::new(operator::<Clerk>)?;
    harness.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a"}, "stringData": {"key": "text"}}))?;
    let secret = harness.get::<Secret>("a")?;
    assert_eq!((json!(secret.data), secret.string_data), (json!({"key": "dGV4dA=="}), None));
    Ok(())
}

/// Sets one condition for each word of the Order's item.
#[derive(Controller)]
struct Inspector(StatusWriter<Order>);

#[hooks]
impl Inspector {
    #[reconcile(error_condition = "Ready")]
    async fn inspect(&self, cx: &Cx, order: &Order) -> Result<()> {
        if order.spec.item.is_empty() {
            return Err(Error::permanent("there is no item"));
        }
        let types = order.spec.item.split(' ');
        let conditions = types.fold(Conditions::new(), |all, type_| all.with(type_, true, "Checked", ""));
        Ok(self.0.set(cx, order, OrderStatus { conditions, ..Default::default() }).await?)
    }
}

#[test]
fn conditions_keep_the_order_in_which_they_were_set_and_are_written_once() -> Outcome {
    let mut harness = Harness::new(operator::<Inspector>)?;
    for item in ["Ready Degraded", "Degraded Ready Audited", "Degraded"] {
        harness.apply(&order("a", item))?;
        assert_eq!(harness.settle()?.writes().len(), 1);
        let conditions = harness.get::<Order>("a")?.status.unwrap().conditions;
        assert_eq!(Vec::from_iter(conditions.iter().map(|condition| &*condition.type_)).join(" "), item);
    }
    harness.apply(&order("a", ""))?;
    assert!(harness.reconcile::<Order>("a").is_err());
    assert_eq!(harness.get::<Order>("a")?.status.unwrap().conditions.iter().count(), 2);
    harness.apply(&order("a", "Degraded"))?;
    harness.settle()?;
    assert!(harness.get::<Order>("a")?.status.unwrap().conditions.get("Ready").is_none());
    Ok(())
}

/// Writes a different answer into each Order's status than the [`Clerk`] does.
#[derive(Controller)]
struct Heckler(StatusWriter<Order>);

#[hooks]
impl Heckler {
    #[reconcile]
    async fn heckle(&self, cx: &Cx, order: &Order) -> Result<()> {
        Ok(self.0.set(cx, order, answer("never")).await?)
    }
}

#[test]
fn two_controllers_that_fight_slow_down_in_time_and_do_not_settle() -> Outcome {
    let mut harness = Harness::new(|| operator::<Clerk>().controller::<Heckler>())?;
    harness.apply(&order("a", "tea"))?;
    harness.advance(MINUTE * 5)?;
    assert!((2..=6).contains(&harness.advance(MINUTE)?.writes().len()), "{}", harness.last_runs());
    assert_has(harness.settle(), &["loops", "undo each other's writes"]);
    Ok(())
}
