//! Prints the public API that is in a file of rustdoc's JSON, one item on each line.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = std::env::args_os().nth(1).ok_or("name a file of rustdoc's JSON")?;
    let api = public_api::Builder::from_rustdoc_json(file).omit_blanket_impls(true).build()?.to_string();
    // Lacking a trait is no promise, and no user can name the other two.
    let is_promise = |line: &&str| {
        !(line.starts_with("impl") && [" !core::", "::Freeze for", "::UnsafeUnpin for"].iter().any(|text| line.contains(text)))
    };
    api.lines().filter(is_promise).for_each(|line| println!("{line}"));
    Ok(())
}
