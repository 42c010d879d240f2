//! The comparison as an SVG: for each measure that has a target, three bars and a mark at the target.

use std::fmt::{self, Write};

use crate::report::{Column, Report, Target, short};

const COLOURS: [&str; 3] = ["#1f6feb", "#8c959f", "#d0d7de"];
/// The x coordinate at which the bars start. `LONGEST` is the length of the longest bar of each measure.
const LEFT: f64 = 330.0;
const LONGEST: f64 = 380.0;
const BAR: usize = 13;
const ROW: usize = BAR * 3 + 14;
const TOP: usize = 44;

pub fn of(report: &Report) -> Result<String, fmt::Error> {
    let rows = Vec::from_iter(report.rows.iter().filter_map(|row| match row.measure.target {
        Target::Ratio(_) if row.median(Column::Baseline).is_some() => None,
        Target::Ratio(target) | Target::OfTuned(target) => Some((row, target * row.median(row.rival())?)),
        Target::None | Target::AtLeast(_) | Target::Value(_) => None,
    }));
    let (mut svg, height) = (String::new(), TOP + rows.len() * ROW);
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" font-family="sans-serif" font-size="12">"#
    )?;
    writeln!(
        svg,
        r#"<title>This framework beside kube-rs. Shorter is better.</title><rect width="100%" height="100%" fill="white"/>"#
    )?;
    writeln!(
        svg,
        r#"<text x="10" y="23">Medians. Shorter is better, and the red mark is the target.</text>"#
    )?;
    for ((column, colour), x) in Column::RIVALS.iter().zip(COLOURS).zip((400..).step_by(130)) {
        writeln!(
            svg,
            r#"<rect x="{x}" y="13" width="12" height="12" fill="{colour}"/><text x="{}" y="23">{}</text>"#,
            x + 17,
            column.title()
        )?;
    }
    for ((row, target), top) in rows.iter().zip((TOP..).step_by(ROW)) {
        let medians = Column::RIVALS.map(|column| row.median(column));
        let scale =
            LONGEST / medians.iter().flatten().fold(f64::MIN_POSITIVE, |most, median| most.max(*median));
        writeln!(
            svg,
            r#"<text x="{}" y="{}" text-anchor="end">{}</text>"#,
            LEFT - 10.0,
            top + BAR * 2 - 3,
            row.measure.name
        )?;
        writeln!(
            svg,
            r##"<path d="M{:.1} {}v5" stroke="#cf222e" stroke-width="3"/>"##,
            LEFT + target * scale,
            top - 5
        )?;
        for ((median, colour), y) in medians.iter().zip(COLOURS).zip((top..).step_by(BAR)) {
            let Some(median) = median else { continue };
            let (width, label) =
                ((median * scale).max(1.0), format!("{} {}", short(*median), row.measure.unit));
            writeln!(
                svg,
                r#"<rect x="{LEFT}" y="{y}" width="{width:.1}" height="{}" fill="{colour}"/>"#,
                BAR - 1
            )?;
            writeln!(
                svg,
                r#"<text x="{:.1}" y="{}" font-size="11">{label}</text>"#,
                LEFT + width + 5.0,
                y + BAR - 3
            )?;
        }
    }
    Ok(svg + "</svg>\n")
}
