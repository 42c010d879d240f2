//! Generates random objects that fit a CRD's schema.

use fastrand::Rng;
use serde_json::{Map, Value, json};

/// Generates one object. Seed 0 gives an object with every field, and seed 1 an object with only the required fields.
pub(super) fn object_of(schema: &Value, seed: u64) -> Value {
    let fullness = [1.0, 0.0].get(seed as usize).copied().unwrap_or(0.7);
    Maker { chance: Rng::with_seed(seed), fullness }.object(schema)
}

struct Maker {
    chance: Rng,
    /// The probability that an optional field is present, or that a list or a map has items.
    fullness: f64,
}

impl Maker {
    fn value(&mut self, schema: &Value) -> Value {
        if let Some(choices) = schema["enum"].as_array().or(schema["allOf"][0]["enum"].as_array()) {
            return self.chance.choice(choices).cloned().unwrap_or_default();
        }
        match schema["type"].as_str() {
            Some("object") => self.object(schema),
            Some("array") => (0..self.count(schema, "Items")).map(|_| self.value(&schema["items"])).collect(),
            Some("boolean") => self.chance.bool().into(),
            Some("integer") => self.integer(schema).into(),
            Some("number") => json!(
                schema["minimum"]
                    .as_f64()
                    .or(schema["maximum"].as_f64())
                    .unwrap_or(f64::from(self.chance.u8(..)) / 4.0)
            ),
            Some("string") => self.text(schema).into(),
            _ => self.chance.u8(1..).to_string().into(),
        }
    }

    fn object(&mut self, schema: &Value) -> Value {
        // The schema of a Rust enum is an object with a `oneOf`, in which each variant requires one field.
        let variants = schema["oneOf"].as_array().map_or(&[][..], Vec::as_slice);
        let requires = |schema: &Value, name: &str| {
            schema["required"].as_array().is_some_and(|names| names.iter().any(|found| found == name))
        };
        let (chosen, mut fields) = (self.chance.choice(variants).unwrap_or(&Value::Null), Map::new());
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let is_optional = !variants.iter().any(|variant| requires(variant, name));
            if requires(schema, name)
                || requires(chosen, name)
                || (is_optional && self.chance.f64() < self.fullness)
            {
                fields.insert(name.clone(), self.value(field));
            }
        }
        if schema["additionalProperties"].is_object() {
            fields.extend(
                (0..self.count(schema, "Properties"))
                    .map(|number| (number.to_string(), self.value(&schema["additionalProperties"]))),
            );
        }
        fields.into()
    }

    fn count(&mut self, schema: &Value, of: &str) -> u64 {
        let wanted = if self.chance.f64() < self.fullness { self.chance.u64(1..=3) } else { 0 };
        within(wanted, schema, of)
    }

    /// Often picks the minimum, the maximum or zero, because conversions tend to go wrong at the ends of a range.
    fn integer(&mut self, schema: &Value) -> i64 {
        let [least, most] = [("minimum", i64::MIN), ("maximum", i64::MAX)]
            .map(|(end, usual)| schema[end].as_f64().map_or(usual, |end| end as i64));
        let wanted = self.chance.choice([least, most, 0]).filter(|_| self.chance.u8(..4) == 0);
        wanted.unwrap_or_else(|| self.chance.i64(1..1000)).min(most).max(least)
    }

    fn text(&mut self, schema: &Value) -> String {
        let number = self.chance.u8(1..=28);
        match schema["format"].as_str().or(schema["anyOf"][1]["format"].as_str()) {
            Some("date-time") => format!("2030-01-{number:02}T12:00:00Z"),
            Some("date") => format!("2030-01-{number:02}"),
            Some("ipv4") => format!("192.0.2.{number}"),
            Some("ipv6") => format!("2001:db8::{number}"),
            Some("byte") => "c2FtcGxl".into(),
            _ => (0..within(self.chance.u64(1..=8), schema, "Length"))
                .map(|_| self.chance.lowercase())
                .collect(),
        }
    }
}

/// Clamps `wanted` to the schema's limits. `of` is the suffix of the keywords, such as `Items` for `minItems` and
/// `maxItems`.
fn within(wanted: u64, schema: &Value, of: &str) -> u64 {
    let [least, most] = ["min", "max"].map(|end| schema[format!("{end}{of}")].as_u64());
    wanted.min(most.unwrap_or(u64::MAX)).max(least.unwrap_or(0))
}
