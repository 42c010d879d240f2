//! The plural of a kind, as Kubernetes projects spell them.
//!
//! A general inflection library would give `schemata` and `indices`, and would not give `prometheuses`.

use heck::ToSnakeCase;

const IRREGULAR: [(&str, &str); 27] = [
    ("axis", "axes"),
    ("calf", "calves"),
    ("child", "children"),
    ("criterion", "criteria"),
    ("datum", "data"),
    ("echo", "echoes"),
    ("epoch", "epochs"),
    ("foot", "feet"),
    ("goose", "geese"),
    ("half", "halves"),
    ("hero", "heroes"),
    ("knife", "knives"),
    ("leaf", "leaves"),
    ("life", "lives"),
    ("man", "men"),
    ("matrix", "matrices"),
    ("mouse", "mice"),
    ("person", "people"),
    ("potato", "potatoes"),
    ("quiz", "quizzes"),
    ("shelf", "shelves"),
    ("tomato", "tomatoes"),
    ("tooth", "teeth"),
    ("vertex", "vertices"),
    ("veto", "vetoes"),
    ("wolf", "wolves"),
    ("woman", "women"),
];

const UNCOUNTABLE: &str = "data equipment fish information metadata sheep";

/// Singulars that look like plurals.
const SINGULAR_IN_S: &str =
    "alias atlas aws bias canvas chaos dns gas jenkins kubernetes lens nats nfs os postgres tls";

/// Returns the plural of `kind` in lower case. Only the last word of the kind is inflected.
pub(crate) fn of(kind: &str) -> String {
    let (snake, kind) = (kind.to_snake_case(), kind.to_owned());
    let last = snake.rsplit('_').next().unwrap_or_default();
    let is_among = |words: &str| words.split(' ').any(|word| word == last);
    let ends_with = |endings: &[&str]| endings.iter().any(|ending| last.ends_with(ending));
    let is_acronym = kind.ends_with('S');
    let plural = match IRREGULAR.iter().find(|(singular, _)| *singular == last) {
        Some((_, plural)) => (*plural).to_owned(),
        None if is_among(UNCOUNTABLE) => last.to_owned(),
        None if ends_with(&["sis"]) => format!("{}es", &last[..last.len() - 2]),
        None if is_acronym
            || is_among(SINGULAR_IN_S)
            || ends_with(&["ss", "us", "is", "x", "z", "ch", "sh"]) =>
        {
            format!("{last}es")
        }
        // The word is already a plural, as in Endpoints and Settings.
        None if ends_with(&["s"]) => last.to_owned(),
        None if ends_with(&["y"]) && last.len() > 1 && !ends_with(&["ay", "ey", "oy", "uy"]) => {
            format!("{}ies", &last[..last.len() - 1])
        }
        None => format!("{last}s"),
    };
    format!("{}{plural}", kind[..kind.len() - last.len()].to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scaffold::built_in;

    #[test]
    fn it_agrees_with_kubernetes_on_every_built_in_kind() {
        for kind in built_in::KINDS {
            assert_eq!(of(kind.name), kind.plural);
        }
    }

    #[test]
    fn awkward_words_come_out_right() {
        let cases = "Gateway gateways, Proxy proxies, Index indexes, Schema schemas, Prometheus prometheuses, Redis redises, \
            Postgres postgreses, Analysis analyses, SalesPerson salespeople, Human humans, BookShelf bookshelves, Quiz quizzes, \
            Repo repos, UserSettings usersettings, TimeSeries timeseries, ExternalDNS externaldnses, Alias aliases, Patch patches, \
            S3Bucket s3buckets, Route53 route53s, UserData userdata, Y ys";
        for (kind, plural) in cases.split(", ").filter_map(|case| case.split_once(' ')) {
            assert_eq!(of(kind), plural);
        }
    }
}
