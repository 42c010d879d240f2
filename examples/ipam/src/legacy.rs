//! Reads the legacy file that listed the pools before they were Pool objects.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use ipnet::Ipv4Net;
use serde::Deserialize;

use crate::api::{Pool, PoolSpec};

#[derive(clap::Args)]
pub struct Migration {
    /// A file of `pools: [{name, cidr}]`. On each election, those that do not exist yet are created
    #[arg(long, env = "LEGACY_POOLS", value_name = "FILE", value_parser = checked)]
    legacy_pools: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    pools: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    cidr: String,
}

impl Migration {
    /// Reads the file again, and returns the Pools that it lists.
    pub fn pools(&self) -> Result<Vec<Pool>, String> {
        let Some(path) = &self.legacy_pools else { return Ok(Vec::new()) };
        read(path).map_err(|problem| format!("cannot use --legacy-pools {}: {problem}", path.display()))
    }
}

/// Validates the file when the flag is parsed, so that a mistake is reported at start-up and not only when a standby is
/// elected.
fn checked(path: &str) -> Result<PathBuf, String> {
    read(path.as_ref()).map(|_| path.into())
}

fn read(path: &Path) -> Result<Vec<Pool>, String> {
    let file = std::fs::File::open(path).map_err(|error| error.to_string())?;
    let File { pools } = serde_saphyr::from_reader(file)
        .map_err(|error| format!("it is not of the form `pools: [{{name, cidr}}]`: {error}"))?;
    let mut names = HashSet::new();
    let pool = |Entry { name, cidr }| {
        let is_word = |word: &str| {
            let is_letter = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
            word.starts_with(is_letter)
                && word.ends_with(is_letter)
                && word.chars().all(|letter| is_letter(letter) || letter == '-')
        };
        if name.len() > 253 || !name.split('.').all(is_word) {
            return Err(format!(
                "a Pool cannot be called {name:?}. Use lower-case letters, digits, dashes and dots"
            ));
        }
        // Some programs read a number with a leading zero as octal, so accept only the canonical spelling.
        if cidr.parse::<Ipv4Net>().map(|range| range.to_string()).as_ref() != Ok(&cidr) {
            return Err(format!("the cidr of {name:?} is {cidr:?}. Write an IPv4 range as in 192.0.2.0/24"));
        }
        if !names.insert(name.clone()) {
            return Err(format!("two pools are called {name:?}. Rename or remove one"));
        }
        Ok(Pool::new(&name, PoolSpec { cidr }))
    };
    pools.into_iter().map(pool).collect()
}
