//! An operator that uses every attribute, option and handle of release 0.1. Never edit it.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret, Service};
use kube::{
    CustomResource,
    api::{ApiResource, PartialObjectMeta},
};
use operator_core::{
    Counter, Gauge, Histogram, WatchSpec,
    election::{Lock, LockType},
    prelude::*,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "frozen.example.com", version = "v1", kind = "Book", namespaced, status = "BookStatus")]
pub struct BookSpec {
    /// With none, the reconcile fails.
    pub pages: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BookStatus {
    pub bound: Option<u8>,
    #[serde(default)]
    pub conditions: Conditions,
}

/// A second version.
pub mod v2 {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "frozen.example.com", version = "v2", kind = "Book", namespaced, status = "BookStatus")]
    pub struct BookSpec {
        pub leaves: u16,
    }

    impl From<super::Book> for Book {
        fn from(super::Book { metadata, spec, status }: super::Book) -> Self {
            Self { metadata, spec: BookSpec { leaves: spec.pages.into() }, status }
        }
    }

    impl TryFrom<Book> for super::Book {
        type Error = std::num::TryFromIntError;

        fn try_from(Book { metadata, spec, status }: Book) -> Result<Self, Self::Error> {
            Ok(Self { metadata, spec: super::BookSpec { pages: spec.leaves.try_into()? }, status })
        }
    }
}

/// The names of the hooks that have run.
#[derive(Clone, Default)]
pub struct Ran(pub Arc<Mutex<BTreeSet<&'static str>>>);

impl Ran {
    fn note(&self, hook: &'static str) -> Result<()> {
        self.0.lock().unwrap().insert(hook);
        Ok(())
    }
}

#[derive(clap::Args)]
struct Paper {
    #[arg(long, default_value = "white")]
    colour: String,
}

const FINALIZER: &str = "frozen.example.com/shelved";
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Controller)]
#[controller(name = "binder", serial_group = "shop", spans_namespaces)]
struct Bindery {
    #[handle(recreate)]
    pages: Owned<ConfigMap>,
    status: StatusWriter<Book>,
    events: Events,
    paper: Flags<Paper>,
    ran: Given<Ran>,
    #[handle(name = "frozen_runs", help = "Runs", label_names = ["colour"])]
    runs: Counter<1>,
    #[handle(name = "frozen_books", help = "Books")]
    books: Gauge,
    #[handle(name = "frozen_pages", help = "Pages", buckets = [1, 10])]
    sizes: Histogram,
}

#[hooks]
impl Bindery {
    #[on_elected(timeout = "1m", backoff = "10ms", max_backoff = "1s")]
    async fn open(&self, _: &LiveCx) -> Result<()> {
        self.ran.note("on_elected")
    }

    #[on_init(timeout = MINUTE, backoff = "10ms", max_backoff = "1s")]
    async fn count(&self, _: &Cx) -> anyhow::Result<u32> {
        self.ran.0.lock().unwrap().insert("on_init");
        Ok(0)
    }

    #[reconcile(timeout = "1m", backoff = "10ms", max_backoff = "1s", every = "1h", changes = [spec, status, labels, annotations], error_condition = "Ready")]
    async fn bind(&self, cx: &Cx, book: &Book, runs: &mut u32) -> Result<()> {
        *runs += 1;
        self.runs.with([&self.paper.colour]).inc();
        self.sizes.observe(book.spec.pages.into());
        if book.spec.pages == 0 {
            return Err(Error::permanent("it has no pages"));
        }
        let pages = (1..=book.spec.pages).map(|number| {
            let mut page = ConfigMap::default();
            page.metadata.name = Some(format!("{}-{number}", book.name_any()));
            page.data = Some([("colour".into(), self.paper.colour.clone())].into());
            page
        });
        self.pages.apply_only(cx, book, Vec::from_iter(pages)).await?;
        let conditions = Conditions::new().with("Bound", true, "Bound", "");
        self.status.set(cx, book, BookStatus { bound: Some(book.spec.pages), conditions }).await?;
        self.events.normal(cx, book, "Bound", "It is bound.");
        self.ran.note("reconcile")
    }

    #[reconcile_all(group_by = |book| book.spec.pages, debounce = "1ms", max_wait = "1s",  gates_readiness)]
    async fn stack(&self, _: &Cx, books: &Group<Book, u8>, _: &u32) -> Result<()> {
        self.books.set(books.len() as f64);
        self.ran.note("reconcile_all")
    }

    #[finalize(FINALIZER, timeout = "1m", backoff = "10ms", max_backoff = "1s")]
    async fn unshelve(&self, _: &Cx, _: &Book) -> Result<Cleanup> {
        self.ran.note("finalize").map(|()| Cleanup::Done)
    }

    #[on_gone(timeout = "1m", backoff = "10ms", max_backoff = "1s")]
    async fn forget(&self, _: &Cx, _: &Gone<Book>) -> Result<()> {
        self.ran.note("on_gone")
    }

    #[while_leading(backoff = "10ms", max_backoff = "1s")]
    async fn lead(&self, _: &Cx) -> Result<()> {
        self.ran.note("while_leading")
    }
}

#[derive(Controller)]
#[controller(every_replica)]
struct Visitor {
    #[handle(labels = "tier=web", fields = "type=Opaque", namespaces = ["default"], optional)]
    secrets: Cache<PartialObjectMeta<Secret>>,
    #[handle(by = |book| book.spec.pages, own_namespace)]
    books: Index<Book, u8>,
    #[handle(verbs = [get, create], own_namespace)]
    writer: Writer<Secret>,
    #[handle(subresource = "status", verbs = [get])]
    raw: Raw<Namespace>,
    #[handle(groups = ["*"])]
    watches: Watches,
    waker: Waker,
    ran: Given<Ran>,
}

#[hooks]
impl Visitor {
    #[reconcile(labels = "!hidden", fields = "metadata.name=kubernetes", namespaces = ["default"])]
    async fn look(&self, cx: &Cx, _: &Service) -> Result<()> {
        self.secrets.list(cx).all()?;
        self.books.get(cx, &1).all()?;
        self.watches
            .open(cx, WatchSpec::namespaced(&ApiResource::erase::<Book>(&())).metadata_only())?
            .list(cx)?
            .all()?;
        self.ran.note("selected")
    }

    #[reconcile_all(own_namespace, concurrency = 2, every = "1h", changes = [labels])]
    async fn glance(&self, _: &Cx, _: &Group<Secret>) -> Result<()> {
        self.ran.note("one group")
    }

    #[while_running(backoff = "10ms")]
    async fn visit(&self, cx: &Cx) -> Result<()> {
        let mut card = Secret::default();
        (card.metadata.name, card.metadata.namespace) =
            (Some("card".into()), Some(cx.operator_namespace().into()));
        self.writer.create_if_absent(cx, card).await?;
        self.raw.all(cx).get_status("default").await?;
        self.waker.wake(Key::<Service>::new("default", "kubernetes"));
        self.ran.note("while_running")
    }
}

#[derive(Controller)]
struct Editor {
    ran: Given<Ran>,
}

#[hooks]
impl Editor {
    #[mutate(operations = [create], own_namespace, fail_open)]
    async fn stamp(&self, _: &AdmissionCx, book: &mut Book) -> Result<()> {
        book.labels_mut().insert("stamped".into(), "yes".into());
        self.ran.note("mutate")
    }

    #[validate(operations = [create, update, delete], subresources = ["status"], labels = "stamped", namespaces = ["default"], timeout = "20s")]
    async fn limit(&self, cx: &AdmissionCx, book: &Book, _: Option<&Book>) -> Result<()> {
        if book.spec.pages > 9 {
            cx.deny("spec.pages", "that is too many");
        }
        self.ran.note("validate")
    }
}

pub fn operator(ran: Ran) -> Operator {
    Operator::new("frozen")
        .crd_version::<v2::Book, Book>()
        .given(ran)
        .lock(Lock::new("frozen").lock_type(LockType::ConfigMapsLeases))
        .webhook_cert_lifetime(MINUTE * 60 * 24 * 365 * 100)
        .controller::<Bindery>()
        .controller::<Visitor>()
        .controller::<Editor>()
}
