//! Tests writes under a seeded random mix of desired states, manual edits, other field managers, webhooks and restarts.
//! Permitted writes must succeed and settle, delete nothing unasked, and keep other writers' data.
//!
//! The API server is the oracle: dry runs say what each child should look like. `PROPTEST_RNG_SEED` chooses another
//! sequence of steps, and `RANDOM_WRITES_MINUTES` sets how long the test runs.

mod factory;
mod kinds;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PatchParams, PostParams};

use self::{
    factory::{Factory, RECREATED},
    kinds::{Field, Subject, subjects},
};
use crate::support::*;

const STEPS: usize = 120;
const MANAGER: &str = "test/factory";
const REPLICAS: &str = "/spec/replicas";

/// Sets or removes the member at `pointer`. Its parent must be there.
fn set(object: &mut Value, pointer: &str, value: Option<&Value>) {
    let (parent, name) = pointer.rsplit_once('/').unwrap();
    let (members, name) =
        (object.pointer_mut(parent).unwrap().as_object_mut().unwrap(), name.replace("~1", "/"));
    match value {
        Some(value) => members.insert(name, value.clone()),
        None => members.remove(&name),
    };
}

/// One child, and what the test knows about it.
struct Child<'a> {
    site: &'a Site,
    subject: Subject,
    api: Api<DynamicObject>,
    name: String,
    wanted: Value,
    uid: Value,
    /// The fields that someone else has written, and which may therefore hold more than the operator applies.
    touched: BTreeSet<String>,
    /// Values that others have set, and that must stay.
    theirs: BTreeMap<String, Value>,
    /// The entries that other writers have added to the status, by the name of the list.
    their_entries: BTreeMap<&'static str, Vec<Value>>,
}

impl<'a> Child<'a> {
    fn new(site: &'a Site, subject: Subject) -> Self {
        let kind = GroupVersionKind::try_from(
            serde_json::from_value::<kube::api::TypeMeta>(subject.least.clone()).unwrap(),
        )
        .unwrap();
        let (touched, theirs, their_entries) = Default::default();
        Self {
            api: Api::default_namespaced_with(site.client(), &ApiResource::from_gvk(&kind)),
            name: subject.kind().to_lowercase(),
            wanted: subject.least.clone(),
            uid: Value::Null,
            site,
            subject,
            touched,
            theirs,
            their_entries,
        }
    }

    async fn stored(&self) -> Value {
        json!(self.api.get(&self.name).await.unwrap())
    }

    async fn apply(&self, name: &str, params: &PatchParams, body: &Value) -> kube::Result<DynamicObject> {
        let request =
            kube::core::Request::new(self.api.resource_url()).patch(name, params, &Patch::Apply(())).unwrap();
        self.site
            .client()
            .request(request.map(|_| operator_core::inspection::apply_text(body).into_bytes()))
            .await
    }

    async fn ask(&self) {
        self.site.widget(&self.name, &self.wanted.to_string()).await;
    }

    /// Picks a random field. A field that can conflict is three times as likely as any other field.
    fn pick_field(&self, random: &mut fastrand::Rng) -> Field {
        let fields =
            self.subject.fields.iter().flat_map(|field| vec![field; if field.can_conflict { 3 } else { 1 }]);
        random.choice(Vec::from_iter(fields)).unwrap().clone()
    }

    /// Forgets what others wrote and records the new UID, after the child was replaced by a new object.
    async fn start_afresh(&mut self) {
        self.site.settle().await.unwrap();
        (self.touched, self.theirs, self.their_entries) = Default::default();
        self.uid = self.stored().await["metadata"]["uid"].take();
    }

    async fn want_something_else(&mut self, random: &mut fastrand::Rng) -> String {
        let field = self.pick_field(random);
        let value = field.values.get(random.usize(..=field.values.len()));
        let was_wanted = self.wanted.pointer(&field.pointer).is_some();
        let count = self.stored().await["spec"]["replicas"].take();
        set(&mut self.wanted, &field.pointer, value);
        if value.is_some() {
            self.theirs.remove(&field.pointer);
        } else if was_wanted && field.pointer == REPLICAS && count != 0 {
            // The operator keeps a replica count that the hook stops setting, for an autoscaler to take over. A count
            // of 0 is not kept, because an autoscaler would not raise it.
            self.theirs.insert(REPLICAS.into(), count);
            self.touched.insert(REPLICAS.into());
        }
        self.ask().await;
        format!("want {} to be {value:?}", field.pointer)
    }

    async fn want_another_status(&mut self, random: &mut fastrand::Rng) -> String {
        let mut some =
            |names: &[&'static str]| Vec::from_iter(names.iter().copied().filter(|_| random.bool()));
        let conditions = some(&["Ready", "Synced"])
            .into_iter()
            .fold(Conditions::new(), |all, type_| all.with(type_, true, "Ours", ""));
        let parents = Value::from_iter(
            some(&["a", "b"])
                .into_iter()
                .map(|name| json!({"name": name, "controller": "us", "conditions": conditions})),
        );
        let tasks = Value::from_iter(some(&["a"]).into_iter().map(|name| (name, "1")));
        self.wanted["status"] = json!({"conditions": conditions, "parents": parents, "tasks": tasks});
        self.ask().await;
        format!("want the status {}", self.wanted["status"])
    }

    /// Changes a random field, as `kubectl edit` or another field manager's apply would. An edit that the server
    /// refuses counts as no edit.
    async fn edit(&mut self, random: &mut fastrand::Rng) -> String {
        let field = self.pick_field(random);
        let (value, is_apply) = (field.values.get(random.usize(..=field.values.len())), random.u8(..3) == 0);
        let mut edited = if is_apply { self.subject.least.clone() } else { self.stored().await };
        if edited.pointer(field.pointer.rsplit_once('/').unwrap().0).is_none() {
            return "nothing".into();
        }
        set(&mut edited, &field.pointer, value);
        let reply = if is_apply {
            // The other writer applies only the chosen field, and uses a separate field manager for each field.
            if let Some((pointer, _)) = &self.subject.immutable {
                set(&mut edited, pointer, None);
            }
            self.apply(&self.name, &PatchParams::apply(&field.pointer).force(), &edited).await
        } else {
            let params = PostParams { field_manager: Some("kubectl-edit".into()), dry_run: false };
            self.api.replace(&self.name, &params, &serde_json::from_value(edited).unwrap()).await
        };
        let Ok(reply) = reply else { return "an edit that the server refuses".into() };
        self.touched.insert(field.pointer.clone());
        self.theirs.remove(&field.pointer);
        if !field.can_conflict && value.is_some() && self.wanted.pointer(&field.pointer).is_none() {
            self.theirs.extend(
                json!(reply).pointer(&field.pointer).map(|value| (field.pointer.clone(), value.clone())),
            );
        }
        format!(
            "{} {} to be {value:?}",
            if is_apply { "another manager applies" } else { "edit" },
            field.pointer
        )
    }

    /// Adds an annotation as another writer. Also adds a sidecar and status entries, if the kind can hold them.
    async fn add_something(&mut self, step: usize) -> String {
        let mut edited = self.stored().await;
        let mut added = vec![("/metadata/annotations/theirs", json!(step.to_string()))];
        set(&mut edited, added[0].0, Some(&added[0].1));
        let containers = edited.pointer_mut("/spec/template/spec/containers").and_then(Value::as_array_mut);
        if let Some(containers) =
            containers.filter(|containers| containers.len() == 1 && self.subject.kind() != "Job")
        {
            containers.push(json!({"name": "sidecar", "image": "side:1"}));
            added.push(("/spec/template/spec/containers/1/name", json!("sidecar")));
        }
        let params = PostParams { field_manager: Some("injector".into()), dry_run: false };
        self.api.replace(&self.name, &params, &serde_json::from_value(edited).unwrap()).await.unwrap();
        self.theirs.extend(added.into_iter().map(|(pointer, value)| (pointer.into(), value)));
        if self.subject.kind() == "Gadget" {
            self.site.settle().await.unwrap();
            let (stored, name) = (self.stored().await, format!("theirs-{step}"));
            for (list, entry) in
                [("conditions", json!({"type": name})), ("parents", json!({"name": name, "kind": "Mesh"}))]
            {
                let mut entries = stored["status"][list].as_array().cloned().unwrap_or_default();
                entries.insert(0, entry.clone());
                self.their_entries.entry(list).or_default().insert(0, entry);
                self.api
                    .patch_status(
                        &self.name,
                        &by("vendor"),
                        &Patch::Merge(json!({"status": {list: entries}})),
                    )
                    .await
                    .unwrap();
            }
        }
        "another writer adds to it".into()
    }

    async fn lose_managers(&mut self) -> String {
        self.api
            .patch(&self.name, &by("cleaner"), &Patch::Merge(json!({"metadata": {"managedFields": [{}]}})))
            .await
            .unwrap();
        "its managedFields are cleared".into()
    }

    async fn want_the_forbidden(&mut self) -> String {
        let Some((pointer, values)) = self.subject.immutable.clone() else { return "nothing".into() };
        let (allowed, before, errors) =
            (self.wanted.clone(), self.stored().await, self.site.journal.entries("error").len());
        set(&mut self.wanted, pointer, values.iter().find(|value| allowed.pointer(pointer) != Some(value)));
        self.ask().await;
        if RECREATED.contains(&self.subject.kind()) && self.subject.kind() != "PersistentVolumeClaim" {
            self.start_afresh().await;
            assert_ne!(self.uid, before["metadata"]["uid"], "{pointer} has changed");
        } else {
            self.site.journal.has_many("error", errors + 1).await;
            let (error, field) =
                (self.site.journal.entries("error").remove(errors), pointer[1..].replace('/', "."));
            assert!(
                error.contains(&format!("this change of `{field}")) && error.contains("new name"),
                "{error}"
            );
            assert_eq!(self.stored().await, before);
            self.wanted = allowed;
            self.ask().await;
        }
        format!("want {pointer} to change")
    }

    /// Returns what the API server would store if the operator applied the wanted object under `name`.
    async fn dry_run(&self, name: &str, stored: &Value) -> Value {
        let mut body = with(self.wanted.clone(), json!({"metadata": {"name": name}, "status": null}));
        if stored.pointer(REPLICAS).is_some() && body.pointer(REPLICAS).is_none() && name == self.name {
            set(&mut body, REPLICAS, stored.pointer(REPLICAS));
        }
        json!(self.apply(name, &PatchParams::apply(MANAGER).force().dry_run(), &body).await.unwrap())
    }

    async fn check(&self) -> Result<(), String> {
        let stored = self.stored().await;
        let expect = |what: &str, found: Option<&Value>, expected: Option<&Value>| {
            (found == expected)
                .then_some(())
                .ok_or(format!("{what} is {found:?} and not {expected:?}, in {stored}"))
        };
        expect("the UID", stored.pointer("/metadata/uid"), Some(&self.uid))?;
        for (pointer, value) in &self.theirs {
            expect(&format!("their {pointer}"), stored.pointer(pointer), Some(value))?;
        }
        let (again, afresh) = (self.dry_run(&self.name, &stored).await, self.dry_run("fresh", &stored).await);
        for pointer in self.subject.fields.iter().map(|field| &field.pointer) {
            let expected = if self.touched.contains(pointer) { &again } else { &afresh };
            // Treat an empty list as absent. No field manager owns an empty keyed list, so no apply removes such a
            // list.
            let [found, expected] = [&stored, expected]
                .map(|object| object.pointer(pointer).filter(|value| **value != json!([])));
            expect(pointer, found, expected)?;
        }
        for (list, key) in [("conditions", "type"), ("parents", "name")]
            .into_iter()
            .filter(|_| self.subject.kind() == "Gadget")
        {
            let entries = |object: &Value| object["status"][list].as_array().cloned().unwrap_or_default();
            let (theirs, ours): (Vec<_>, Vec<_>) = entries(&stored)
                .into_iter()
                .partition(|entry| entry[key].as_str().unwrap().starts_with("theirs"));
            let names = |entries: Vec<Value>| {
                let mut names = Vec::from_iter(entries.into_iter().map(|mut entry| entry[key].take()));
                names.sort_by_key(Value::to_string);
                Value::from(names)
            };
            expect(
                list,
                Some(&theirs.into()),
                Some(&json!(self.their_entries.get(list).unwrap_or(&Vec::new()))),
            )?;
            expect(list, Some(&names(ours)), Some(&names(entries(&self.wanted))))?;
        }
        self.wanted
            .pointer("/status/tasks")
            .map_or(Ok(()), |tasks| expect("the tasks", stored.pointer("/status/tasks"), Some(tasks)))
    }
}

#[tokio::test]
async fn whatever_happens_nothing_is_lost_every_change_lands_and_the_writes_stop() {
    let variable = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    let (seed, minutes) = (variable("PROPTEST_RNG_SEED").unwrap_or(1), variable("RANDOM_WRITES_MINUTES"));
    let site = Site::with_kinds(local().all_rights().object(&gadget_crd(|_| {}))).await;
    site.run(rewriter()).await;
    let (mut operator, mut random) = (site.start::<Factory>().await, fastrand::Rng::with_seed(seed));
    let mut children = Vec::from_iter(subjects().into_iter().map(|subject| Child::new(&site, subject)));
    for child in &mut children {
        for field in &child.subject.fields {
            set(&mut child.wanted, &field.pointer, field.values.get(random.usize(..=field.values.len())));
        }
        child.ask().await;
    }
    site.settle().await.unwrap();
    for child in &mut children {
        child.uid = child.stored().await["metadata"]["uid"].take();
    }
    // A kind with more fields is picked more often.
    let turns = Vec::from_iter(
        children.iter().enumerate().flat_map(|(at, child)| vec![at; child.subject.fields.len()]),
    );
    let (began, mut costs) = (Instant::now(), BTreeMap::<usize, usize>::new());
    for step in (0..).take_while(|step| {
        minutes.map_or(*step < STEPS, |minutes| began.elapsed() < Duration::from_mins(minutes))
    }) {
        let (child, since) = (&mut children[*random.choice(&turns).unwrap()], site.count(Requests::writes()));
        // A step may cost four writes: a takeover of fields, a repair, the apply and a fingerprint. A Gadget may also
        // need a status write.
        let mut most_writes = 4 + usize::from(child.subject.kind() == "Gadget");
        let story = match random.u8(..40) {
            0..4 if child.subject.kind() == "Gadget" => child.want_another_status(&mut random).await,
            0..17 => child.want_something_else(&mut random).await,
            17..30 => child.edit(&mut random).await,
            30..33 => child.add_something(step).await,
            33 if child.subject.kind() != "Gadget" => child.lose_managers().await,
            33..37 => child.want_the_forbidden().await,
            37 if child.subject.kind() != "PersistentVolumeClaim" => {
                child.api.delete(&child.name, &kube::api::DeleteParams::background()).await.unwrap();
                child.start_afresh().await;
                most_writes -= 2;
                "it is deleted".into()
            }
            _ => {
                operator = site.restart::<Factory>(operator).await;
                most_writes = 0;
                "a restart".into()
            }
        };
        println!("step {step}, {}: {story}", child.subject.kind());
        // `settle` also runs every key once more, and fails if that second pass writes anything.
        site.settle().await.unwrap();
        child
            .check()
            .await
            .unwrap_or_else(|problem| panic!("PROPTEST_RNG_SEED={seed}, step {step}: {problem}"));
        let writes = site.requests(Requests::writes()).split_off(since);
        let landed =
            writes.iter().filter(|write| most_writes == 0 || write.status_code() < Some(300)).count();
        assert!(landed <= most_writes, "PROPTEST_RNG_SEED={seed}, step {step}: {writes:?}");
        *costs.entry(landed).or_default() += 1;
    }
    let repairs = site
        .requests(Requests::writes())
        .iter()
        .filter(|write| write.parameter("fieldManager") == Some("test/factory/repair"))
        .count();
    println!("steps by their number of writes: {costs:?}. Repairs: {repairs}");
    assert!(repairs > 0 && costs.len() > 2);
}
