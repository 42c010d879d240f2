//! The API server accepts a generated CRD. The CRD's schema rejects the values that the Rust type would reject, and
//! every other value is stored without loss.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    num::NonZeroU32,
};

use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, runtime::RawExtension};
use kube::CustomResource;
use operator_core::merge_variants;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::support::*;

macro_rules! types {
    ($($item:item)*) => {$(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)] $item)*};
}

types! {
    enum Plain { On, Off }

    /// An enum with docs.
    enum Documented {
        /// The first.
        First,
        Second,
    }

    enum External {
        /// On a disk.
        Disk { size: u32 },
        Url(String),
    }

    #[serde(tag = "type")]
    #[schemars(transform = merge_variants)]
    enum Internal {
        /// It has no fields.
        Point,
        Circle { radius: u32, label: Option<String> },
        #[serde(rename_all = "kebab-case")]
        Box { side_length: u8, label: String, namespace: Plain, #[serde(default)] open: bool },
    }

    #[serde(tag = "kind", content = "with")]
    #[schemars(transform = merge_variants)]
    enum Adjacent { Ping, Get { path: String }, Put { path: String, body: Internal } }

    #[schemars(transform = merge_variants)]
    enum Mixed { Auto, Fixed(u8) }

    #[serde(untagged)]
    enum Untagged { Count(u8), Name(String) }

    #[serde(tag = "kind", content = "with")]
    #[schemars(transform = merge_variants)]
    enum Filter { All, Names(Vec<String>), Ports(Vec<u16>), Move(u8, String), Any(Vec<Value>) }

    struct Open {
        name: String,
        #[serde(flatten)]
        extra: BTreeMap<String, String>,
    }

    enum Colour { Red(u8), Blue(u8) }

    struct Flattened {
        name: String,
        #[serde(flatten)]
        source: External,
        #[serde(flatten)]
        colour: Colour,
    }

    struct FlattenedTag {
        name: String,
        #[serde(flatten)]
        shape: Internal,
    }
}

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "test.example.com", version = "v1", kind = "Sundry", namespaced)]
struct SundrySpec {
    int8: Option<i8>,
    int32: Option<i32>,
    int64: Option<i64>,
    uint16: Option<u16>,
    uint32: Option<u32>,
    uint64: Option<u64>,
    positive: Option<NonZeroU32>,
    #[schemars(range(max = 9))]
    digit: Option<u32>,
    list: Option<Vec<u32>>,
    map: Option<BTreeMap<String, u32>>,
    by_number: Option<BTreeMap<u8, String>>,
    pair: Option<(u32, u32)>,
    #[serde(default)]
    #[schemars(schema_with = "int_or_string")]
    memory: Option<Quantity>,
    #[serde(default)]
    #[schemars(schema_with = "bare_object")]
    raw: Option<RawExtension>,
    open: Option<Open>,
    filter: Option<Filter>,
    four: Option<Ipv4Addr>,
    address: Option<IpAddr>,
    anything: Option<Value>,
    bag: Option<serde_json::Map<String, Value>>,
    plain: Option<Plain>,
    /// Its own docs.
    documented: Option<Documented>,
    external: Option<External>,
    internal: Option<Internal>,
    many: Option<Vec<Internal>>,
    adjacent: Option<Adjacent>,
    mixed: Option<Mixed>,
    untagged: Option<Untagged>,
    flattened: Option<Flattened>,
    flattened_tag: Option<FlattenedTag>,
}

/// This function and the next return the same schemas as k8s-openapi's `schemars` feature does.
fn int_or_string(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"x-kubernetes-int-or-string": true})
}

fn bare_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "nullable": true})
}

/// Returns each field's test values: some that the field's Rust type accepts, and some that it rejects.
fn candidates() -> Value {
    let (circle, lidless) =
        (json!({"type": "Circle", "radius": 1}), json!({"type": "Box", "label": "a", "namespace": "On"}));
    let whole = json!({"type": "Box", "side-length": 2, "label": "a", "namespace": "On", "open": true});
    json!({
        "int8": [-128, 127, -129, 128],
        "int32": [i32::MIN, i32::MAX, i64::from(i32::MIN) - 1, 1u64 << 31, 1.5, "1"],
        "int64": [i64::MIN, i64::MAX, 1u64 << 63],
        "uint16": [0, 65535, 65536, -1],
        "uint32": [0, u32::MAX, 1u64 << 32, -1, null],
        "uint64": [i64::MAX, -1, 1e30],
        "positive": [1, 0, 1u64 << 32],
        "digit": [9],
        "list": [[1], [1, 1u64 << 32]],
        "map": [{"a": 1}, {"a": 1u64 << 32}],
        "by_number": [{"7": "a"}, {"7": 7}],
        "pair": [[1, 2], [1], [1, 2, 3], [1, 1u64 << 32]],
        "memory": [1u64 << 32, "4Gi", true],
        "raw": [{"a": {"b": 1}}],
        "open": [{"name": "a", "more": "b"}, {"more": "b"}],
        "filter": [{"kind": "Ports", "with": [80]}, {"kind": "Move", "with": [1, "a"]}, {"kind": "Any", "with": [true]}],
        "four": ["192.0.2.1", "192.0.2.01", "192.0.2.256", "2001:db8::1"],
        "address": ["192.0.2.1", "2001:db8::1", "192.0.2.01", "nowhere"],
        "anything": [1, {"a": [{"b": true}]}],
        "bag": [{"a": {"b": 1}}, 7],
        "plain": ["On", "Off", "Dim", null],
        "documented": ["First", "Second", "Third", null],
        "external": [{"Disk": {"size": 1}}, {"Url": "a"}, null, {}, {"Disk": {"size": 1u64 << 32}}, {"Disk": {"size": 1}, "Url": "a"}],
        "internal": [
            {"type": "Point"}, circle, whole, null, lidless, {"type": "Circle"}, {"type": "Line"}, {"radius": 1},
            {"type": "Circle", "radius": 1u64 << 32}, {"type": "Box", "side-length": 2, "label": "a"},
            {"type": "Box", "side-length": 2, "label": null, "namespace": "On"},
        ],
        "many": [[circle, whole], [circle, lidless]],
        "adjacent": [
            {"kind": "Ping"}, {"kind": "Get", "with": {"path": "/"}}, {"kind": "Put", "with": {"path": "/", "body": circle}},
            {"kind": "Get"}, {"kind": "Put", "with": {"path": "/"}}, {"kind": "Put", "with": {"path": "/", "body": lidless}},
        ],
        "mixed": ["Auto", {"Fixed": 1}, null],
        "untagged": [1, "a", null],
        "flattened": [{"name": "a", "Url": "a", "Red": 1}, {"name": "a", "Url": "a"}, {"name": "a", "Url": "a", "Red": 256}],
        "flattened_tag": [{"name": "a", "type": "Circle", "radius": 1}, {"name": "a", "type": "Circle"}, circle],
    })
}

#[tokio::test]
async fn the_server_takes_just_what_the_type_does_and_gives_it_back_whole() {
    let cluster = local().crd::<Sundry>().start().await.unwrap();
    let mut disagreements = Vec::new();
    for (field, values) in candidates().as_object().unwrap() {
        for (number, value) in values.as_array().unwrap().iter().enumerate() {
            let (name, spec) = (format!("{}-{number}", field.replace('_', "-")), json!({field: value}));
            let object = json!({"apiVersion": "test.example.com/v1", "kind": "Sundry", "metadata": {"name": name}, "spec": spec});
            match (serde_json::from_value::<SundrySpec>(spec.clone()), cluster.apply(&object).await) {
                (Ok(sent), Ok(_)) => {
                    assert_eq!(cluster.get::<Sundry>(&name).await.unwrap().spec, sent, "{spec}");
                    // Apply the object again as the Rust type serializes it, with its nulls and defaults.
                    let again = cluster.apply(&Sundry::new(&name, sent.clone())).await.unwrap();
                    assert_eq!(SundrySpec::deserialize(&again["spec"]).unwrap(), sent, "{spec}");
                }
                (Err(_), Err(_)) => {}
                (Ok(_), Err(error)) => disagreements.push(format!("{spec} is refused: {error}")),
                (Err(_), Ok(_)) => disagreements.push(format!("{spec} is let in")),
            }
        }
    }
    assert!(disagreements.is_empty(), "{disagreements:#?}");

    let refusal = async |spec: Value| {
        let object = json!({"apiVersion": "test.example.com/v1", "kind": "Sundry", "metadata": {"name": "a"}, "spec": spec});
        cluster.apply(&object).await.unwrap_err().to_string()
    };
    assert!(refusal(json!({"digit": 10})).await.contains("less than or equal to 9"));
    assert!(
        refusal(json!({"internal": {"type": "Circle"}}))
            .await
            .contains("radius is required when type is Circle")
    );
}

types! {
    #[serde(tag = "type")]
    enum Unmerged { Point, Line }
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "test.example.com", version = "v1", kind = "Drawing")]
struct DrawingSpec {
    shape: Unmerged,
}

#[test]
fn an_enum_that_kube_cannot_merge_is_named_with_the_remedy() {
    let error =
        operator_testing::Harness::new(|| Operator::new("draw").crd::<Drawing>()).unwrap_err().to_string();
    assert!(
        error.contains("drawings.test.example.com") && error.contains("operator_core::merge_variants"),
        "{error}"
    );
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "test.example.com", version = "v1", kind = "Outline", namespaced)]
struct OutlineSpec {
    /// The first.
    top: Heading,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
struct Heading {
    #[schemars(description = "As long as all those of a pod template. ".repeat(8000))]
    title: String,
    below: Vec<Heading>,
    next: Option<Box<Heading>>,
}

#[tokio::test]
async fn a_type_that_contains_itself_and_has_long_descriptions_makes_a_crd_that_a_plain_kubectl_apply_takes()
{
    let site = Site::on(local()).await;
    let operator = site.operator::<Maker<ConfigMap>>().crd::<Outline>();
    let crd = operator_core::inspection::describe(&operator, "default").unwrap().crds.remove(0);
    assert!(crd.to_string().contains("The first."));
    let mut kubectl =
        std::process::Command::new(operator_testing::programs::Program::KUBECTL.find().await.unwrap());
    kubectl.args(["apply", "--cache-dir=", "-f"]).arg(site.file(crd.to_string()));
    let kubectl = site.spawn(kubectl).unwrap();
    assert!(kubectl.exited().await.success(), "{}", kubectl.log());

    let heading = |below, next| json!({"title": "a", "below": below, "next": next});
    let last = heading(json!([]), Value::Null);
    let top = heading(json!([heading(json!([last]), last.clone())]), last);
    eventually("it is served", async || {
        site.apply(&object::<Outline>(json!({"spec": {"top": top}}))).await.ok()
    })
    .await;
    assert_eq!(json!(site.get::<Outline>("a").await.unwrap().spec.top), top);
}
