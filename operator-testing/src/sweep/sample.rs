//! The variables that choose which cases of a sweep or a simulation run.

use crate::error::{Error, Result};

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// The name of the test, which is the name of its thread. It is empty if the thread does not tell.
pub(crate) fn test_name() -> String {
    std::thread::current().name().filter(|name| *name != "main").unwrap_or_default().to_owned()
}

/// Returns the number of cases and the seed, or `None` for all cases. The variables `OPERATOR_<tool>_SAMPLE` and
/// `OPERATOR_<tool>_SEED` override what the test has `chosen`.
pub(crate) fn sample_from_environment(
    tool: &str,
    chosen: Option<(usize, u64)>,
) -> Result<Option<(usize, u64)>> {
    fn number<T: std::str::FromStr>(name: &str, text: &str) -> Result<T> {
        text.trim().parse().map_err(|_| Error(format!("{name} is {text:?}. Set it to a whole number")))
    }
    let ((cases, seed), is_finite) = (chosen.unzip(), tool == "SWEEP");
    let [cases_name, seed_name] = ["SAMPLE", "SEED"].map(|name| format!("OPERATOR_{tool}_{name}"));
    let cases = match variable(&cases_name) {
        Some(text) if text == "all" && is_finite => None,
        Some(text) => {
            let or_all = |Error(error)| Error(error + if is_finite { ", or to `all`" } else { "" });
            Some(number(&cases_name, &text).map_err(or_all)?)
        }
        None => cases,
    };
    if cases == Some(0) {
        return Err(Error("a sample of 0 cases would prove nothing. Make it 1 or more".into()));
    }
    let seed = variable(&seed_name).map(|text| number(&seed_name, &text)).transpose()?.or(seed).unwrap_or(0);
    Ok(cases.map(|cases| (cases, seed)))
}
