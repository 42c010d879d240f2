//! The figures: medians, spread and ratios, as tables and as JSON.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Column {
    Framework,
    Kube,
    Tuned,
    /// The framework or an example, with few objects. `Large` is the same program with ten times as many.
    Small,
    Large,
    /// What the measure is compared against, if that is not kube-rs. It is usually the framework in another setup.
    Baseline,
}

impl Column {
    pub const RIVALS: [Self; 3] = [Self::Framework, Self::Kube, Self::Tuned];

    pub fn title(self) -> &'static str {
        match self {
            Self::Framework => "This framework",
            Self::Kube => "kube-rs",
            Self::Tuned => "kube-rs, tuned",
            Self::Small => "Few objects",
            Self::Large => "Ten times as many",
            Self::Baseline => "Against",
        }
    }
}

/// The limit that a measure should meet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    None,
    /// A limit on the ratio of the framework's figure to that of default kube-rs or to the baseline, or of the `Large`
    /// figure to the `Small` one.
    Ratio(f64),
    /// A lower limit on that ratio.
    AtLeast(f64),
    /// A limit on the ratio of the framework's figure to that of tuned kube-rs.
    OfTuned(f64),
    Value(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Measure {
    pub table: &'static str,
    pub name: &'static str,
    pub unit: &'static str,
    pub target: Target,
}

pub struct Row {
    pub measure: Measure,
    samples: BTreeMap<Column, Vec<f64>>,
}

#[derive(Default)]
pub struct Report {
    pub rows: Vec<Row>,
}

/// Returns the percentile by the nearest-rank method, or `None` if there are no samples.
pub fn percentile(samples: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied()
}

impl Report {
    pub fn add(&mut self, measure: Measure, column: Column, sample: f64) {
        eprintln!("  {}, {}: {} {}", measure.name, column.title(), short(sample), measure.unit);
        if self.rows.iter().all(|row| row.measure != measure) {
            self.rows.push(Row { measure, samples: BTreeMap::new() });
        }
        let rows = self.rows.iter_mut().filter(|row| row.measure == measure);
        rows.for_each(|row| row.samples.entry(column).or_default().push(sample));
    }

    pub fn to_json(&self) -> Value {
        let row = |row: &Row| {
            let Measure { table, name, unit, target } = row.measure;
            let figures = row.samples.iter().map(|(column, samples)| {
                (column.title(), json!({"median": row.median(*column), "samples": samples}))
            });
            let target = match target {
                Target::None => Value::Null,
                Target::Ratio(ratio) => json!({"ratio": ratio}),
                Target::OfTuned(ratio) => json!({"ratioToTuned": ratio}),
                Target::AtLeast(ratio) => json!({"leastRatio": ratio}),
                Target::Value(value) => json!({"value": value}),
            };
            json!({"table": table, "name": name, "unit": unit, "figures": Value::from_iter(figures), "ratio": row.ratio(), "target": target, "isMet": row.is_met()})
        };
        self.rows.iter().map(row).collect()
    }
}

impl Row {
    pub fn median(&self, column: Column) -> Option<f64> {
        percentile(self.samples.get(&column)?, 50)
    }

    pub fn ratio(&self) -> Option<f64> {
        let of =
            |ours, theirs| Some(self.median(ours)? / self.median(theirs).filter(|theirs| *theirs > 0.0)?);
        of(Column::Framework, Column::Baseline)
            .or(of(Column::Framework, self.rival()))
            .or(of(Column::Large, Column::Small))
    }

    /// The kube-rs that the ratio is to.
    pub fn rival(&self) -> Column {
        if matches!(self.measure.target, Target::OfTuned(_)) { Column::Tuned } else { Column::Kube }
    }

    fn is_met(&self) -> Option<bool> {
        match self.measure.target {
            Target::None => None,
            Target::Ratio(most) | Target::OfTuned(most) => Some(self.ratio()? <= most),
            Target::AtLeast(least) => Some(self.ratio()? >= least),
            Target::Value(most) => Some(self.median(Column::Framework)? <= most),
        }
    }

    fn cell(&self, column: Column) -> Option<String> {
        let [least, median, most] =
            [0, 50, 100].map(|percent| percentile(self.samples.get(&column)?, percent).map(short));
        Some(if least == most { median? } else { format!("{} ({}–{})", median?, least?, most?) })
    }
}

/// Formats a number with three significant digits, but keeps every digit before the decimal point.
pub fn short(number: f64) -> String {
    let decimals =
        if number.fract() == 0.0 { 0.0 } else { (2.0 - number.abs().log10().floor()).clamp(0.0, 4.0) };
    format!("{number:.*}", decimals as usize)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut printed = BTreeSet::new();
        for table in self.rows.iter().map(|row| row.measure.table).filter(|table| printed.insert(*table)) {
            let rows = Vec::from_iter(self.rows.iter().filter(|row| row.measure.table == table));
            let columns = BTreeSet::from_iter(rows.iter().flat_map(|row| row.samples.keys().copied()));
            let titles = String::from_iter(columns.iter().map(|column| format!(" {} |", column.title())));
            writeln!(f, "\n| {table} |{titles} Ratio | Target |\n{}|", "|---".repeat(columns.len() + 3))?;
            for row in rows {
                let Measure { name, unit, target, .. } = row.measure;
                let cells = String::from_iter(
                    columns.iter().map(|column| format!(" {} |", row.cell(*column).unwrap_or_default())),
                );
                let target = match target {
                    Target::None => String::new(),
                    Target::Ratio(ratio) => ratio.to_string(),
                    Target::OfTuned(ratio) => format!("{ratio} of tuned"),
                    Target::AtLeast(ratio) => format!("{ratio} or more"),
                    Target::Value(value) => format!("{value} {unit}"),
                };
                let verdict = if row.is_met() == Some(false) { ", **missed**" } else { "" };
                writeln!(
                    f,
                    "| {name}, {unit} |{cells} {} | {target}{verdict} |",
                    row.ratio().map(short).unwrap_or_default()
                )?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_medians_their_spread_their_ratio_and_its_verdict() {
        let (mut report, measure) = (
            Report::default(),
            Measure { table: "T", name: "RSS", unit: "MiB", target: Target::Ratio(0.25) },
        );
        for (ours, theirs) in [(90.0, 100.0), (20.5, 100.0), (30.0, 100.0)] {
            report.add(measure, Column::Framework, ours);
            report.add(measure, Column::Kube, theirs);
        }
        assert!(
            report.to_string().ends_with("| RSS, MiB | 30 (20.5–90) | 100 | 0.300 | 0.25, **missed** |\n"),
            "{report}"
        );
        assert_eq!(percentile(&Vec::from_iter((1..=200).map(f64::from)), 99), Some(198.0));
    }
}
