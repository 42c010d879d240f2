//! Shows the objects that result from running the operator on the samples, in the tables that kubectl would print.
//!
//! Apart from the table columns, only the data of ConfigMaps is shown. A Secret's data is never shown.

use std::fmt::Write;

use anyhow::{Context, Result};
use kube::{
    Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject},
    discovery::{Discovery, verbs},
};
use serde::Deserialize;
use serde_json::Value;

const AS_TABLE: &str = "application/json;as=Table;g=meta.k8s.io;v=v1";
const MOST_ROWS: usize = 30;
const MOST_LINES: usize = 60;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Table {
    column_definitions: Option<Vec<Column>>,
    rows: Option<Vec<Row>>,
}

#[derive(Deserialize)]
struct Column {
    name: String,
    /// Above zero for a column that kubectl shows only with `-o wide`.
    priority: u32,
}

#[derive(Deserialize)]
struct Row {
    cells: Vec<Value>,
    object: DynamicObject,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Whether the operator has admission or conversion webhooks. `outline` is the output of `describe --format json`.
pub(super) fn has_webhooks(outline: &Value) -> bool {
    let mut hooks = items(&outline["controllers"]).flat_map(|controller| items(&controller["hooks"]));
    items(&outline["conversions"]).next().is_some()
        || hooks.any(|hook| hook["hook"] == "validate" || hook["hook"] == "mutate")
}

/// Returns the resources that the controllers in `outline` read or write.
pub(super) fn resources_in(outline: &Value) -> Vec<String> {
    let uses = items(&outline["controllers"])
        .flat_map(|controller| items(&controller["reads"]).chain(items(&controller["writes"])));
    uses.filter_map(|used| Some(used["resource"].as_str()?.to_owned())).collect()
}

/// The table of each kind that has objects to show, after the name of the kind.
#[derive(Default, PartialEq)]
pub(super) struct Overview(Vec<(String, String)>);

impl Overview {
    /// The tables that differ from those in `earlier`, and the kinds that no longer have one.
    pub(super) fn changes_since(&self, earlier: &Self) -> String {
        let changed = self.0.iter().filter(|table| !earlier.0.contains(table)).map(|(_, text)| text.clone());
        let emptied = earlier.0.iter().filter(|(kind, _)| self.0.iter().all(|(present, _)| present != kind));
        changed.chain(emptied.map(|(kind, _)| format!("{kind}\n  none left\n\n"))).collect()
    }
}

/// Returns tables of every custom object, and of every other object that `operator` has written. If `only` is given,
/// the tables cover only those resources.
pub(super) async fn of(client: Client, operator: &str, only: Option<&[String]>) -> Result<Overview> {
    let mut discovery = Discovery::new(client.clone());
    if let Some(resources) = only {
        let groups = resources.iter().map(|resource| resource.split_once('.').map_or("", |(_, group)| group));
        discovery = discovery.filter(&Vec::from_iter(groups));
    }
    let discovery = discovery.run().await.context("cannot list the cluster's kinds")?;
    let mut kinds: Vec<_> = discovery.groups().flat_map(|group| group.recommended_resources()).collect();
    // Skip `events.k8s.io`, which serves the same Events as the core group.
    kinds.retain(|(kind, abilities)| {
        let resource = format!("{}.{}", kind.plural, kind.group);
        let is_wanted =
            only.is_none_or(|only| only.iter().any(|wanted| wanted == resource.trim_end_matches('.')));
        is_wanted && abilities.supports_operation(verbs::WATCH) && kind.group != "events.k8s.io"
    });
    kinds.sort_by_key(|(kind, _)| (!is_custom(kind), kind.kind.clone()));
    let (mut tables, manager) = (Vec::new(), format!("{operator}/"));
    let is_written = |row: &Row| {
        row.object
            .managed_fields()
            .iter()
            .flat_map(|entry| &entry.manager)
            .any(|name| name.starts_with(&manager) && !name.ends_with("/webhook-certificate"))
    };
    for (kind, _) in kinds {
        let path = format!("{}?includeObject=Object", DynamicObject::url_path(&kind, None));
        let request = http::Request::get(path).header(http::header::ACCEPT, AS_TABLE).body(Vec::new())?;
        let table: Table = client
            .request(request)
            .await
            .map_err(operator_testing::Error::from)
            .with_context(|| format!("cannot list {}", kind.plural))?;
        let rows: Vec<_> =
            table.rows.into_iter().flatten().filter(|row| is_custom(&kind) || is_written(row)).collect();
        if !rows.is_empty() {
            let mut text = String::new();
            show(&mut text, &kind, &table.column_definitions.unwrap_or_default(), &rows)?;
            tables.push((kind.kind, text));
        }
    }
    Ok(Overview(tables))
}

fn is_custom(kind: &ApiResource) -> bool {
    kind.group.contains('.') && !kind.group.ends_with(".k8s.io")
}

fn show(text: &mut String, kind: &ApiResource, columns: &[Column], rows: &[Row]) -> std::fmt::Result {
    let is_shown = |column: &Column| column.priority == 0 && column.name != "Age";
    let is_spread = rows.iter().any(|row| row.object.namespace().is_some_and(|name| name != "default"));
    let headings = columns.iter().filter(|column| is_shown(column)).map(|column| column.name.to_uppercase());
    let mut lines =
        vec![is_spread.then(|| "NAMESPACE".to_owned()).into_iter().chain(headings).collect::<Vec<_>>()];
    for row in rows.iter().take(MOST_ROWS) {
        let cells =
            columns.iter().zip(&row.cells).filter(|(column, _)| is_shown(column)).map(
                |(_, cell)| match cell {
                    Value::Null => String::new(),
                    Value::String(cell) => printable(cell),
                    other => other.to_string(),
                },
            );
        lines.push(row.object.namespace().filter(|_| is_spread).into_iter().chain(cells).collect());
    }
    let width = |column: usize| lines.iter().filter_map(|line| Some(line.get(column)?.chars().count())).max();
    writeln!(text, "{}", kind.kind)?;
    for line in &lines {
        let cells =
            line.iter().enumerate().map(|(column, cell)| format!("  {cell:0$} ", width(column).unwrap_or(0)));
        writeln!(text, "{}", cells.collect::<String>().trim_end())?;
    }
    if rows.len() > MOST_ROWS {
        writeln!(text, "  and {} more", rows.len() - MOST_ROWS)?;
    }
    if kind.api_version == "v1" && kind.kind == "ConfigMap" {
        rows.iter().take(MOST_ROWS).try_for_each(|row| show_data(text, &row.object))?;
    }
    writeln!(text)
}

fn show_data(text: &mut String, config_map: &DynamicObject) -> std::fmt::Result {
    for (key, value) in config_map.data["data"].as_object().into_iter().flatten() {
        let lines: Vec<_> = value.as_str().unwrap_or_default().lines().map(printable).collect();
        if let [only] = lines.as_slice() {
            writeln!(text, "  {key} of {}: {only}", config_map.name_any())?;
            continue;
        }
        writeln!(text, "\n  {key} of {}:", config_map.name_any())?;
        lines.iter().take(MOST_LINES).try_for_each(|line| writeln!(text, "    | {line}"))?;
        if lines.len() > MOST_LINES {
            writeln!(text, "    and {} more lines", lines.len() - MOST_LINES)?;
        }
    }
    Ok(())
}

/// Replaces control characters, so that an object's text cannot send escape sequences to the terminal.
fn printable(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && letter != '\t', "\u{fffd}")
}
