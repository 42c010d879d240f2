//! Label and field selectors, in kubectl's syntax. The server applies them to lists and watches. This crate also
//! evaluates them, to decide whether the reply to one of its own requests belongs in a store.

use std::{collections::BTreeMap, fmt};

use kube::core::{Expression, Selector, SelectorExt};
use serde_json::Value;

use super::{error::Error, names};

/// Parses a label selector in kubectl's syntax, for example from an annotation. An empty selector matches everything.
/// The error is [permanent](Error::permanent).
///
/// ```
/// use kube::core::SelectorExt;
///
/// let selector = operator_core::parse_label_selector("tier in (web,db),!legacy")?;
/// assert!(selector.matches(&[("tier".into(), "db".into())].into()));
/// assert!(operator_core::parse_label_selector("tier in").is_err_and(|error| error.is_permanent()));
/// # Ok::<(), operator_core::Error>(())
/// ```
pub fn parse_label_selector(text: &str) -> Result<Selector, Error> {
    Selectors::parse(text, "").map(|selectors| selectors.labels).map_err(Error::permanent)
}

/// A label selector and a field selector. Their terms are sorted, so that different spellings compare equal and share a
/// watch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Selectors {
    labels: Selector,
    fields: Vec<FieldTerm>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct FieldTerm {
    path: String,
    is_negated: bool,
    value: String,
}

impl Selectors {
    pub(crate) fn parse(labels: &str, fields: &str) -> Result<Self, String> {
        Ok(Self {
            labels: terms(labels, label_term).map(Selector::from_iter).ok_or_else(|| {
                format!("{labels:?} is not a label selector. Write one as in `tier=web,stage in (a,b),!legacy`")
            })?,
            fields: terms(fields, field_term).ok_or_else(|| {
                format!("{fields:?} is not a field selector. Write one as in `spec.nodeName=a,status.phase!=Failed`")
            })?,
        })
    }

    /// Selects the object called `name`, whatever characters the name contains.
    pub(crate) fn named(name: &str) -> Self {
        let term = FieldTerm { path: "metadata.name".into(), is_negated: false, value: name.into() };
        Self { fields: vec![term], ..Self::default() }
    }

    /// Selects the objects that have each of these labels.
    pub(crate) fn labelled(labels: &[(&str, &str)]) -> Self {
        let terms = labels.iter().map(|&(key, value)| Expression::Equal(key.into(), value.into()));
        Self { labels: terms.collect(), ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.labels.selects_all() && self.fields.is_empty()
    }

    pub(crate) fn labels(&self) -> &Selector {
        &self.labels
    }

    pub(crate) fn has_fields(&self) -> bool {
        !self.fields.is_empty()
    }

    /// The name that the field selector requires, if it has a `metadata.name=` term.
    pub(crate) fn name(&self) -> Option<&str> {
        let term = self.fields.iter().find(|term| term.path == "metadata.name" && !term.is_negated)?;
        Some(&term.value)
    }

    pub(crate) fn query(&self) -> Vec<(&'static str, String)> {
        let fields = self.fields.iter().map(|FieldTerm { path, is_negated, value }| {
            let value = value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
            format!("{path}{}={value}", if *is_negated { "!" } else { "" })
        });
        let pairs =
            [("labelSelector", self.labels.to_string()), ("fieldSelector", Vec::from_iter(fields).join(","))];
        pairs.into_iter().filter(|(_, text)| !text.is_empty()).collect()
    }

    pub(crate) fn matches_labels(&self, labels: &BTreeMap<String, String>) -> bool {
        self.labels.matches(labels)
    }

    /// Whether an object matches, where `field` returns the object's value at a path. A few selectable fields of
    /// built-in kinds are not plain paths, so the answer can be wrong for them. The watch then corrects the store.
    pub(crate) fn matches(&self, field: impl Fn(&[&str]) -> Option<Value>) -> bool {
        let labels = || serde_json::from_value::<BTreeMap<_, _>>(field(&["metadata", "labels"])?).ok();
        let holds = |term: &FieldTerm| {
            let is_equal = match field(&Vec::from_iter(term.path.split('.'))) {
                None | Some(Value::Null) => matches!(&*term.value, "" | "false" | "0"),
                Some(Value::String(text)) => text == term.value,
                Some(other) => term.value.parse::<Value>().is_ok_and(|wanted| wanted == other),
            };
            is_equal != term.is_negated
        };
        (self.labels.selects_all() || self.matches_labels(&labels().unwrap_or_default()))
            && self.fields.iter().all(holds)
    }
}

impl fmt::Display for Selectors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.query().into_iter().map(|(_, text)| text)).join("; "))
    }
}

/// A label selector that is evaluated through a lookup function, so the labels need not be in a map.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct LabelTest(Vec<Expression>);

impl From<Selector> for LabelTest {
    fn from(selector: Selector) -> Self {
        Self(selector.into_iter().collect())
    }
}

impl LabelTest {
    pub(crate) fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|term| match term {
            Expression::In(key, values) => label(key).is_some_and(|value| values.contains(value)),
            Expression::NotIn(key, values) => label(key).is_none_or(|value| !values.contains(value)),
            Expression::Equal(key, value) => label(key) == Some(value),
            Expression::NotEqual(key, value) => label(key) != Some(value),
            Expression::Exists(key) => label(key).is_some(),
            Expression::DoesNotExist(key) => label(key).is_none(),
        })
    }
}

impl fmt::Display for LabelTest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(Expression::to_string)).join(","))
    }
}

/// Splits at each comma that is not in parentheses.
fn terms<T: Ord>(text: &str, parse: fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let mut is_in_set = false;
    let chunks = text.split_terminator(|letter| {
        is_in_set = (is_in_set || letter == '(') && letter != ')';
        letter == ',' && !is_in_set
    });
    let mut terms: Vec<_> = chunks.map(|chunk| parse(chunk.trim())).collect::<Option<_>>()?;
    terms.sort();
    terms.dedup();
    Some(terms)
}

/// Splits `a=b`, `a==b` or `a!=b` into its two sides, and whether the operator is `!=`.
fn comparison(term: &str) -> Option<(&str, &str, bool)> {
    let (left, right) = term.split_once('=')?;
    Some(match left.strip_suffix('!') {
        Some(left) => (left.trim(), right.trim(), true),
        None => (left.trim(), right.strip_prefix('=').unwrap_or(right).trim(), false),
    })
}

fn label_term(term: &str) -> Option<Expression> {
    let key = |key: &str| (names::is_label_value(key) || names::is_qualified(key)).then(|| key.to_owned());
    let value = |value: &str| (value.is_empty() || names::is_label_value(value)).then(|| value.to_owned());
    if let Some((left, right, is_negated)) = comparison(term) {
        let (key, value) = (key(left)?, value(right)?);
        return Some(if is_negated {
            Expression::NotEqual(key, value)
        } else {
            Expression::Equal(key, value)
        });
    }
    if let Some((head, set)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
        let values = set.split(',').map(|item| value(item.trim())).collect::<Option<_>>()?;
        return match Vec::from_iter(head.split_whitespace()).as_slice() {
            [name, "in"] => Some(Expression::In(key(name)?, values)),
            [name, "notin"] => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    match term.strip_prefix('!') {
        Some(name) => key(name.trim()).map(Expression::DoesNotExist),
        None => key(term).map(Expression::Exists),
    }
}

fn field_term(term: &str) -> Option<FieldTerm> {
    let (path, value, is_negated) = comparison(term)?;
    let is_sound = path.split('.').all(names::is_label_value) && !value.contains(['=', '\\']);
    is_sound.then(|| FieldTerm { path: path.into(), is_negated, value: value.into() })
}

#[cfg(test)]
mod tests {
    use proptest::{collection, prelude::*};
    use serde_json::json;

    use super::*;

    fn term() -> impl Strategy<Value = Expression> {
        let (key, value) = ("[abc]", "[xy]?");
        let set = || collection::btree_set(value, 1..3);
        prop_oneof![
            (key, set()).prop_map(|(key, values)| Expression::In(key, values)),
            (key, set()).prop_map(|(key, values)| Expression::NotIn(key, values)),
            (key, value).prop_map(|(key, value)| Expression::Equal(key, value)),
            (key, value).prop_map(|(key, value)| Expression::NotEqual(key, value)),
            key.prop_map(Expression::Exists),
            key.prop_map(Expression::DoesNotExist),
        ]
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn a_label_test_agrees_with_kube(terms in collection::vec(term(), 0..3), labels in collection::btree_map("[abc]", "[xy]?", 0..3)) {
            let selector = Selector::from_iter(terms);
            let admitted = LabelTest::from(selector.clone()).matches(|key| labels.get(key).map(String::as_str));
            prop_assert_eq!(admitted, selector.matches(&labels));
        }
    }

    #[test]
    fn spellings_of_one_selector_are_equal() {
        let parse = |labels, fields| Selectors::parse(labels, fields).unwrap();
        let selectors = parse("example.com/tier == web, stage notin (b, a),!old,new", "type!=x, a.b==1");
        assert_eq!(selectors, parse("new,!old,stage notin(a,b),example.com/tier=web", "a.b=1,type!=x"));
        assert_eq!(selectors.to_string(), "stage notin (a,b),example.com/tier=web,new,!old; a.b=1,type!=x");
    }

    #[test]
    fn what_is_no_selector_is_refused() {
        for labels in ["a b", "a=b=c", "a in b", "a in (b", "=b", "a,,b", "a=b&watch=true", "a>1"] {
            assert!(Selectors::parse(labels, "").is_err(), "{labels}");
        }
        for fields in ["a", "a..b=c", "a in (b)", "a=b=c"] {
            assert!(Selectors::parse("", fields).is_err(), "{fields}");
        }
    }

    #[test]
    fn an_object_is_judged_as_the_server_judges_it() {
        let pod = json!({"metadata": {"labels": {"tier": "web"}}, "spec": {"nodeName": "a", "size": 3}});
        let admits = |labels, fields| {
            Selectors::parse(labels, fields)
                .unwrap()
                .matches(|path| pod.pointer(&format!("/{}", path.join("/"))).cloned())
        };
        assert!(admits(
            "tier=web,stage!=a",
            "spec.nodeName=a,spec.size=3,spec.hostNetwork=false,status.phase!=Failed"
        ));
        assert!(!admits("tier=db", "") && !admits("", "spec.nodeName=") && !admits("", "spec.size!=3"));
    }
}
