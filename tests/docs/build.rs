//! Joins the tutorial's blocks of code, which make one program.

use std::{env, fs, io, path::Path};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=../../docs/tutorial.md");
    let page = fs::read_to_string("../../docs/tutorial.md")?;
    let code = String::from_iter(page.split("```").filter_map(|block| block.strip_prefix("rust\n")));
    fs::write(Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("tutorial.rs"), code)
}
