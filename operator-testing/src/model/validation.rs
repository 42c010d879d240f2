//! Validates a custom object against the schema of its CRD.
//!
//! An update may keep a value that has become invalid, for example under a stricter CRD. So each value is paired with
//! its old version, and one that has not changed is not checked.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::jiff::{Timestamp, civil::Date};
use regex::Regex;
use serde_json::{Value, json};

use super::{
    refusal::{FieldError, Outcome, Stop},
    schema::Schema,
};

/// The API server evaluates no CEL rule on an object that has an error with one of these reasons.
const BLOCKING: [&str; 5] = [
    "FieldValueNotSupported",
    "FieldValueRequired",
    "FieldValueTooLong",
    "FieldValueTooMany",
    "FieldValueTypeInvalid",
];

/// The other formats that the API server checks, each with a pattern for values that certainly have the format. Any
/// other value is not modelled. The server ignores a format that it does not know.
const OTHER_FORMATS: [(&str, &str); 6] = [
    ("uri", r"^([a-z][a-z0-9+.-]*://[A-Za-z0-9.-]+(:[0-9]+)?)?(/[A-Za-z0-9._~/=&?:@,+-]*)?$"),
    ("duration", r"^([0-9]+(\.[0-9]+)?(ns|us|ms|s|m|h|d|w))+$"),
    ("hostname k8s-long-name", r"^[a-z0-9]{1,63}$|^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.){1,3}[a-z]{2,60}$"),
    ("k8s-short-name", r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$"),
    ("email", r"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*$"),
    ("bsonobjectid creditcard hexcolor isbn isbn10 isbn13 mac rgbcolor ssn uuid3 uuid4 uuid5", "^$"),
];

/// Adds the errors of `new` to `errors`, which holds those of its metadata. For a write to the status, only the CEL
/// rules look at the rest of the object.
pub(super) fn validate(
    schema: &Schema,
    (new, old): (&Value, Option<&Value>),
    is_for_status: bool,
    errors: &mut Vec<FieldError>,
) -> Outcome<()> {
    let root = Place { schema, path: String::new(), value: new, old };
    match is_for_status {
        true => root
            .below()
            .iter()
            .filter(|place| place.path == "status")
            .try_for_each(|status| status.check(errors))?,
        false => root.check(errors)?,
    }
    let has_duplicates = |old| {
        let mut found = Vec::new();
        Place { schema, path: String::new(), value: old, old: None }.check_keys(&mut found);
        !found.is_empty()
    };
    let mut duplicates = Vec::new();
    root.check_keys(&mut duplicates);
    if !duplicates.is_empty() && !old.is_some_and(has_duplicates) {
        errors.extend(duplicates);
    }
    if !schema.has_rules() {
        return Ok(());
    } else if errors.iter().any(|error| BLOCKING.contains(&error.reason)) {
        let note = "some validation rules were not checked because the object was invalid";
        errors.push(FieldError::invalid("", &Value::Null, note));
        return Ok(());
    }
    root.check_rules(false, errors)
}

/// One value of the object.
struct Place<'a> {
    schema: &'a Schema,
    path: String,
    value: &'a Value,
    old: Option<&'a Value>,
}

impl<'a> Place<'a> {
    /// The values directly below this one. An item has an old version only if its list has keys.
    fn below(&self) -> Vec<Self> {
        let Self { schema, path, value, old } = self;
        let members = value.as_object().into_iter().flatten().filter_map(|(name, value)| {
            let schema = schema.properties.get(name).or(schema.additional_properties.as_deref())?;
            Some(Self { schema, path: self.path_of(name), value, old: old.and_then(|old| old.get(name)) })
        });
        let has_keys = schema.list_keys().is_some_and(|keys| !keys.is_empty());
        let items = value.as_array().into_iter().flatten().enumerate().filter_map(|(index, value)| {
            let mut olds = old.filter(|_| has_keys).and_then(Value::as_array).into_iter().flatten();
            let old = olds.find(|old| schema.key_of(old) == schema.key_of(value));
            Some(Self { schema: schema.items.as_deref()?, path: format!("{path}[{index}]"), value, old })
        });
        members.chain(items).collect()
    }

    /// How many values the schema describes, at this place and below it.
    fn size(&self) -> usize {
        1 + self.below().iter().map(Self::size).sum::<usize>()
    }

    /// The server compares by the schema, so it takes a map with a member that the schema lacks for changed.
    fn is_unchanged(&self) -> bool {
        self.old == Some(self.value) && is_described(self.schema, self.value)
    }

    fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }

    fn check(&self, errors: &mut Vec<FieldError>) -> Outcome<()> {
        let Self { schema, path, value, .. } = self;
        // A null never passes an enum, even one that lists null.
        if self.is_unchanged() || (value.is_null() && schema.nullable && schema.choices.is_empty()) {
            return Ok(());
        }
        let found = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_i64() => "integer",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        let wanted = if schema.is_int_or_string { "integer,string" } else { &schema.type_ };
        let is_allowed = (wanted, found) == ("number", "integer") || (value.is_null() && schema.nullable);
        if !wanted.is_empty() && !wanted.contains(found) && !is_allowed {
            errors.push(self.wrong_type(wanted, found));
        }
        if !schema.choices.is_empty() && (!schema.choices.contains(value) || value.is_null()) {
            let choices = Vec::from_iter(schema.choices.iter().map(Value::to_string)).join(", ");
            let message = format!("Unsupported value: {value}: supported values: {choices}");
            errors.push(FieldError::new("FieldValueNotSupported", path, message));
        }
        match value {
            Value::Number(number) => self.check_number(number.as_f64().unwrap_or_default(), errors),
            Value::String(text) => errors.extend(self.check_text(text)?.into_iter().flatten()),
            Value::Array(items) => {
                errors.extend(self.check_size(items.len(), schema.min_items, schema.max_items))
            }
            Value::Object(members) => {
                errors.extend(self.check_size(members.len(), schema.min_properties, schema.max_properties));
                let missing = schema.required.iter().filter(|name| !members.contains_key(*name));
                errors.extend(missing.map(|name| FieldError::required(&self.path_of(name))));
            }
            Value::Null | Value::Bool(_) => {}
        }
        self.check_alternatives(errors)?;
        self.below().iter().try_for_each(|place| place.check(errors))
    }

    fn breaks(&self, rule: impl std::fmt::Display) -> FieldError {
        FieldError::invalid(&self.path, self.value, &format!("{} in body {rule}", self.path))
    }

    fn wrong_type(&self, wanted: &str, found: &str) -> FieldError {
        let message =
            format!("Invalid value: {found:?}: {} in body must be of type {wanted}: {found:?}", self.path);
        FieldError::new("FieldValueTypeInvalid", &self.path, message)
    }

    fn check_number(&self, number: f64, errors: &mut Vec<FieldError>) {
        let Schema { minimum, maximum, exclusive_minimum, exclusive_maximum, multiple_of, .. } = *self.schema;
        let bounds =
            [(minimum, exclusive_minimum, "greater", 1.0), (maximum, exclusive_maximum, "less", -1.0)];
        for (bound, is_exclusive, word, sign) in bounds {
            let broken =
                bound.filter(|bound| number * sign < bound * sign || (is_exclusive && number == *bound));
            let or_equal = if is_exclusive { "" } else { " or equal to" };
            errors.extend(
                broken.map(|bound| self.breaks(format_args!("should be {word} than{or_equal} {bound}"))),
            );
        }
        let broken = multiple_of.filter(|factor| (number / factor - (number / factor).round()).abs() > 1e-9);
        errors.extend(broken.map(|factor| self.breaks(format_args!("should be a multiple of {factor}"))));
    }

    /// The API server reports only the first broken rule on a text's length and pattern, and then its format.
    fn check_text(&self, text: &str) -> Outcome<[Option<FieldError>; 2]> {
        let (schema, length) = (self.schema, text.chars().count());
        let error = match (schema.max_length, schema.min_length, &schema.pattern) {
            (Some(most), _, _) if length > most => Some(FieldError::too_long(&self.path, most)),
            (_, Some(least), _) if length < least => {
                Some(self.breaks(format_args!("should be at least {least} chars long")))
            }
            (_, _, Some(pattern)) => {
                let regex =
                    schema.regex.get_or_init(|| Regex::new(&with_ascii_classes(pattern)).ok()).as_ref();
                let regex = regex.ok_or_else(|| Stop::NotModelled(format!("the pattern `{pattern}`")))?;
                (!regex.is_match(text)).then(|| self.breaks(format_args!("should match '{pattern}'")))
            }
            _ => None,
        };
        let is_address = |text: &str| text.parse::<IpAddr>().is_ok() || is_ipv4(text);
        let has_format = match &*schema.format {
            "byte" => BASE64_STANDARD.decode(text).is_ok(),
            "date" => text.len() == 10 && text.parse::<Date>().is_ok(),
            "date-time" | "datetime" => text.parse::<Timestamp>().is_ok(),
            "ipv4" => is_ipv4(text),
            "ipv6" => text.parse::<Ipv6Addr>().is_ok(),
            "cidr" => text.split_once('/').is_some_and(|(address, bits)| {
                is_address(address)
                    && bits.parse::<u8>().is_ok_and(|bits| bits <= if is_ipv4(address) { 32 } else { 128 })
            }),
            "uuid" => hex::decode(text.replace('-', "")).is_ok_and(|bytes| bytes.len() == 16),
            other => match OTHER_FORMATS
                .iter()
                .find(|(formats, _)| formats.split(' ').any(|format| format == other))
            {
                Some((_, pattern))
                    if text.is_empty() || !Regex::new(pattern).is_ok_and(|regex| regex.is_match(text)) =>
                {
                    return Err(Stop::NotModelled(format!(
                        "a check of the format `{other}` for {}",
                        self.path
                    )));
                }
                _ => true,
            },
        };
        Ok([error, (!has_format).then(|| self.wrong_type(&schema.format, text))])
    }

    fn check_size(&self, size: usize, least: Option<usize>, most: Option<usize>) -> Option<FieldError> {
        let unit = if self.value.is_array() { "items" } else { "properties" };
        let too_few = least.filter(|least| size < *least);
        let too_many = most.filter(|most| size > *most).map(|most| {
            FieldError::new(
                "FieldValueTooMany",
                &self.path,
                format!("Too many: {size}: must have at most {most} items"),
            )
        });
        too_few.map(|least| self.breaks(format_args!("should have at least {least} {unit}"))).or(too_many)
    }

    /// Checks `allOf`, `anyOf`, `oneOf` and `not`. If no alternative fits, the errors of one of them are reported: the
    /// first of those that describe the most values.
    fn check_alternatives(&self, errors: &mut Vec<FieldError>) -> Outcome<()> {
        let under = |schema| Place { schema, path: self.path.clone(), value: self.value, old: None };
        let errors_under = |schema| {
            let mut errors = Vec::new();
            under(schema).check(&mut errors).map(|()| errors)
        };
        let Schema { all_of, any_of, one_of, not, .. } = self.schema;
        let not = not.as_deref().map_or(&[][..], std::slice::from_ref);
        for (word, schemas) in [("allOf", &all_of[..]), ("anyOf", any_of), ("oneOf", one_of), ("not", not)] {
            let results = schemas.iter().map(errors_under).collect::<Outcome<Vec<_>>>()?;
            let fitting = results.iter().filter(|errors| errors.is_empty()).count();
            let is_met = match word {
                "allOf" => fitting == results.len(),
                "anyOf" => fitting > 0,
                "oneOf" => fitting == 1,
                _ => fitting == 0,
            };
            if !is_met && !results.is_empty() {
                let rule = format!("{:?} does not validate its schemas under {word}", self.path);
                errors.push(FieldError::invalid("", &json!(""), &rule));
                match word {
                    "allOf" => errors.extend(results.into_iter().flatten()),
                    _ if fitting > 0 => {}
                    _ => {
                        let closest = schemas
                            .iter()
                            .zip(results)
                            .min_by_key(|(schema, _)| Reverse(under(schema).size()));
                        errors.extend(closest.into_iter().flat_map(|(_, errors)| errors));
                    }
                }
            }
        }
        Ok(())
    }

    /// Checks that no set has a value twice, and no list with keys has a key twice.
    fn check_keys(&self, errors: &mut Vec<FieldError>) {
        if let (Some(_), Value::Array(items)) = (self.schema.list_keys(), self.value) {
            let (mut seen, mut reported) = (BTreeSet::new(), BTreeSet::new());
            for (index, key) in items.iter().map(|item| self.schema.key_of(item)).enumerate() {
                if !seen.insert(key.clone()) && reported.insert(key.clone()) {
                    let message = format!("Duplicate value: {}", &key[2..]);
                    errors.push(FieldError::new(
                        "FieldValueDuplicate",
                        &format!("{}[{index}]", self.path),
                        message,
                    ));
                }
            }
        }
        self.below().iter().for_each(|place| place.check_keys(errors));
    }

    fn check_rules(&self, is_in_unchanged: bool, errors: &mut Vec<FieldError>) -> Outcome<()> {
        let is_unchanged = is_in_unchanged || self.is_unchanged();
        if let Some(rules) = self.schema.rules.as_ref().filter(|_| !self.value.is_null()) {
            errors.extend(rules.check(
                (self.schema, &self.path),
                (self.value, self.old.filter(|old| !old.is_null())),
                is_unchanged,
            )?);
        }
        self.below().iter().try_for_each(|place| place.check_rules(is_unchanged, errors))
    }
}

/// Whether each member of `value` has a schema, and so on below it. A list without keys is compared as a whole.
fn is_described(schema: &Schema, value: &Value) -> bool {
    let members_are = value.as_object().into_iter().flatten().all(|(name, member)| {
        let own = schema.properties.get(name).or(schema.additional_properties.as_deref());
        own.is_some_and(|own| is_described(own, member))
    });
    let of_items =
        schema.items.as_deref().filter(|_| schema.list_keys().is_some_and(|keys| !keys.is_empty()));
    members_are
        && of_items
            .zip(value.as_array())
            .is_none_or(|(own, items)| items.iter().all(|item| is_described(own, item)))
}

/// Unlike Rust's parser, the API server accepts leading zeros.
fn is_ipv4(text: &str) -> bool {
    let is_octet = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()) && part.parse::<u8>().is_ok();
    text.parse::<Ipv4Addr>().is_ok() || (text.split('.').count() == 4 && text.split('.').all(is_octet))
}

/// In Go, `\w` and `\d` match only ASCII.
fn with_ascii_classes(pattern: &str) -> String {
    let parts = pattern.split(r"\\").map(|part| part.replace(r"\w", "[[:word:]]").replace(r"\d", "[0-9]"));
    Vec::from_iter(parts).join(r"\\")
}
