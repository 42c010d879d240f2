//! Adjusts a derived CRD so that it rejects what its Rust type would reject, and so that the API server accepts the
//! CRD.

use std::panic::catch_unwind;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps as Schema, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use kube::CustomResourceExt;
use serde_json::{Map, Value, json};

/// Less than the 256 KiB limit, to leave room for the labels and annotations that a deployment tool adds.
const LARGEST_CRD: usize = 250 << 10;

/// The format `ipv4` admits leading zeros, and `Ipv4Addr` does not.
const IPV4: &str = r"^((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\.){3}(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)$";

/// The CRD of `K`, or why kube cannot make one.
pub fn crd_of<K: CustomResourceExt>() -> Result<CustomResourceDefinition, String> {
    // A simulation builds the operator for every replica of every case, and deriving its CRDs would take a sixth of the
    // time.
    #[cfg(feature = "simulation")]
    if crate::types::hash::IS_SIMULATING.get() {
        thread_local! {
            static BY_FUNCTION: std::cell::RefCell<crate::types::HashMap<usize, Result<CustomResourceDefinition, String>>> = Default::default();
        }
        let function = K::crd as fn() -> CustomResourceDefinition as usize;
        return BY_FUNCTION
            .with_borrow_mut(|known| known.entry(function).or_insert_with(derive_crd::<K>).clone());
    }
    derive_crd::<K>()
}

fn derive_crd<K: CustomResourceExt>() -> Result<CustomResourceDefinition, String> {
    let mut crd = catch_unwind(K::crd).map_err(|_| {
        format!(
            "kube cannot make the CRD {}. Look for an enum with `#[serde(tag = ...)]`, or whose variants differ in \
             shape, and give it `#[schemars(transform = operator_core::merge_variants)]`",
            K::crd_name()
        )
    })?;
    let schemas = crd.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut());
    for root in schemas.filter_map(|schema| schema.open_api_v3_schema.as_mut()) {
        // The API server has its own schema for `metadata`, so leave that field unchanged.
        let metadata = root.properties.as_mut().and_then(|fields| fields.remove_entry("metadata"));
        tighten(root);
        root.properties.iter_mut().for_each(|fields| fields.extend(metadata.clone()));
    }
    Ok(crd)
}

/// Makes `status.observedGeneration` default to 0 in each version that has the field. Flux takes an object with no
/// status for ready, and with this default it sees that the object's controller has yet to look at it.
pub(crate) fn default_observed_generation(crd: &mut Value) {
    for version in crd["spec"]["versions"].as_array_mut().into_iter().flatten() {
        let Some(status) = version.pointer_mut("/schema/openAPIV3Schema/properties/status") else { continue };
        let is_alone_valid =
            status.get("required").is_none() && status.get("x-kubernetes-validations").is_none();
        if is_alone_valid && status.pointer("/properties/observedGeneration").is_some() {
            status["default"] = json!({"observedGeneration": 0});
        }
    }
}

/// `kubectl apply` keeps a copy of the whole CRD in an annotation, and annotations are limited to 256 KiB. This removes
/// descriptions, the most deeply nested first, until the CRD fits.
pub(crate) fn fit_for_kubectl(crd: &mut Value) {
    /// Removes the descriptions of the fields that lie deeper than `depth`.
    fn trim(schema: &mut Value, depth: usize) {
        let Some(schema) = schema.as_object_mut() else { return };
        if depth == 0 {
            schema.remove("description");
        }
        let fields =
            schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut);
        fields.for_each(|field| trim(field, depth.saturating_sub(1)));
        ["items", "additionalProperties"]
            .iter()
            .for_each(|key| _ = schema.get_mut(*key).map(|inner| trim(inner, depth)));
    }
    // Go's JSON encoder escapes each of these characters as six bytes.
    let size = |crd: &Value| {
        crd.to_string().bytes().map(|byte| if b"<>&".contains(&byte) { 6 } else { 1 }).sum::<usize>()
    };
    for depth in (1..16).rev() {
        if size(crd) <= LARGEST_CRD {
            return;
        }
        let versions = crd["spec"]["versions"].as_array_mut().into_iter().flatten();
        versions.for_each(|version| trim(&mut version["schema"]["openAPIV3Schema"], depth));
    }
}

/// A type that contains itself refers to its own schema, which the server does not allow.
fn refers_to_another(schema: &Schema) -> bool {
    let mut parts = [&schema.any_of, &schema.all_of, &schema.one_of].into_iter().flatten().flatten();
    schema.ref_path.is_some() || parts.any(refers_to_another)
}

fn tighten(schema: &mut Schema) {
    schema.definitions = None;
    if refers_to_another(schema) {
        let Schema { description, default, .. } = std::mem::take(schema);
        *schema = Schema { description, default, nullable: Some(true), ..Schema::default() };
    }
    hoist_flattened(schema);
    match (schema.type_.as_deref(), schema.format.as_deref()) {
        (Some("integer"), _) => bound_integer(schema),
        // An int-or-string may be a `Quantity`, which has no bounds.
        _ if schema.x_kubernetes_int_or_string == Some(true) => {}
        // An object without declared fields, such as a `RawExtension`. The server would otherwise prune all its
        // contents.
        (Some("object"), _)
            if schema.properties.is_none()
                && schema.additional_properties.is_none()
                && schema.pattern_properties.is_none() =>
        {
            schema.x_kubernetes_preserve_unknown_fields = Some(true);
        }
        (Some("string"), Some("ipv4")) => drop(schema.pattern.get_or_insert_with(|| IPV4.into())),
        // The server does not know this format.
        (Some("string"), Some("ip")) if schema.any_of.is_none() => {
            let four = Schema { pattern: Some(IPV4.into()), ..Schema::default() };
            let six = Schema { format: Some("ipv6".into()), ..Schema::default() };
            (schema.format, schema.any_of) = (None, Some(vec![four, six]));
        }
        // Any JSON, or one of several types. The server accepts a field without a type only with this extension.
        (None, _) => schema.x_kubernetes_preserve_unknown_fields = Some(true),
        _ => {}
    }
    // The server checks a null against `enum` and rejects it, even if null is listed. It does not check a null against
    // `allOf`, so move the values there.
    if let Some(mut values) = schema.enum_.take_if(|_| schema.nullable == Some(true)) {
        values.retain(|value| !value.0.is_null());
        schema.all_of.get_or_insert_default().push(Schema { enum_: Some(values), ..Schema::default() });
    }
    // A map with integer keys. A CRD's schema cannot constrain keys, so keep only the schema of the values.
    if let Some(values) = schema.pattern_properties.take().and_then(|patterns| patterns.into_values().next())
    {
        schema.additional_properties = Some(JSONSchemaPropsOrBool::Schema(values.into()));
    }
    match &mut schema.additional_properties {
        // A flattened map. The server does not allow `additionalProperties` beside `properties`.
        Some(JSONSchemaPropsOrBool::Schema(_)) if schema.properties.is_some() => {
            (schema.additional_properties, schema.x_kubernetes_preserve_unknown_fields) = (None, Some(true));
        }
        Some(JSONSchemaPropsOrBool::Schema(values)) => tighten(values),
        // With `additionalProperties: true`, the server would keep the keys but prune what is inside the values.
        Some(JSONSchemaPropsOrBool::Bool(is_open)) => {
            schema.x_kubernetes_preserve_unknown_fields = is_open.then_some(true);
            schema.additional_properties = None;
        }
        None => {}
    }
    match &mut schema.items {
        Some(JSONSchemaPropsOrArray::Schema(items)) => tighten(items),
        // A tuple. The server takes only one schema for all the items.
        Some(JSONSchemaPropsOrArray::Schemas(each)) => {
            let mut items = each
                .first()
                .filter(|first| each.iter().all(|other| other == *first))
                .cloned()
                .unwrap_or_default();
            tighten(&mut items);
            schema.items = Some(JSONSchemaPropsOrArray::Schema(items.into()));
        }
        None => {}
    }
    schema.properties.iter_mut().flatten().for_each(|(_, field)| tighten(field));
}

/// Two flattened enums become an `allOf`, inside which the server allows no field to be declared.
fn hoist_flattened(schema: &mut Schema) {
    for part in schema.all_of.iter_mut().flatten().filter(|part| part.type_.as_deref() == Some("object")) {
        schema.properties.get_or_insert_default().extend(part.properties.take().into_iter().flatten());
        schema.type_ = part.type_.take();
    }
}

/// The server knows only the formats `int32` and `int64`, and warns of the others.
fn bound_integer(schema: &mut Schema) {
    let format = match schema.format.as_deref() {
        Some("int32") => {
            bound(schema, i32::MIN.into(), i32::MAX.into());
            "int32"
        }
        Some("uint32") => {
            bound(schema, 0.0, u32::MAX.into());
            "int64"
        }
        // schemars has bounded the small ones, and the server takes nothing wider than an `i64`.
        Some("int8" | "int16" | "uint8" | "uint16") => "int32",
        Some(_) => "int64",
        None => return,
    };
    schema.format = Some(format.into());
}

/// Limits the range to `least..=most`, and keeps existing bounds that are narrower.
fn bound(schema: &mut Schema, least: f64, most: f64) {
    schema.minimum = Some(schema.minimum.map_or(least, |own| own.max(least)));
    schema.maximum = Some(schema.maximum.map_or(most, |own| own.min(most)));
}
