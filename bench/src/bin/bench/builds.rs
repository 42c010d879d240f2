//! Runs cargo, both to build the measured programs and to compare the build times of a new project with those of a
//! project on plain kube-rs.

use std::{fs, path::Path, process::Command, time::Instant};

use anyhow::{Result, ensure};

use crate::{
    report::{Column, Measure, Report, Target},
    subject::program,
};

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The commit of the first release, and the name under which its router example lies beside the benchmark.
const RELEASE: &str = "1da91a9";
pub const RELEASED_ROUTER: &str = "router-released";

const fn measure_of(name: &'static str, unit: &'static str, target: Target) -> Measure {
    Measure { table: "Builds", name, unit, target }
}

const DEBUG_BUILD: Measure = measure_of("A clean debug build", "s", Target::None);
const REBUILD: Measure = measure_of("The same, after an edit to the reconcile", "s", Target::None);
const RELEASE_BUILD: Measure = measure_of("A clean release build", "s", Target::Ratio(1.3));
const BINARY: Measure = measure_of("The release binary", "MiB", Target::Ratio(1.3));

/// Builds the programs that are measured, because `cargo run` has built only the benchmark itself.
pub fn build_the_subjects() -> Result<()> {
    ensure!(!cfg!(debug_assertions), "the figures of a debug build mean nothing. Pass --release to cargo");
    let examples = ["database", "fleet", "ipam", "router", "webapp"];
    let programs = ["examples-on-kube", "installer", "on-framework", "on-kube", "sharded"];
    let mut build = cargo(Path::new(CHECKOUT));
    build.args(["build", "--release", "--package=operator-bench"]);
    build.args(examples.map(|name| format!("--package={name}")));
    run(build.args(examples.iter().chain(&programs).map(|name| format!("--bin={name}")))).map(drop)
}

/// Builds the release's router example from the repository's history, unless that has been done before.
pub fn build_the_released_router() -> Result<()> {
    if program(RELEASED_ROUTER)?.exists() {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    run(Command::new("git").args(["clone", "--quiet", "--no-checkout", CHECKOUT]).arg(folder.path()))?;
    run(Command::new("git").args(["checkout", "--quiet", RELEASE]).current_dir(&folder))?;
    run(cargo(folder.path()).args([
        "build",
        "--release",
        "--locked",
        "--target-dir=target",
        "--package=router",
    ]))?;
    Ok(fs::copy(folder.path().join("target/release/router"), program(RELEASED_ROUTER)?).map(drop)?)
}

/// Times the builds of both projects, each clean build only once. The projects use the same profiles and dependency
/// versions, secure metrics are off, and downloads are not timed.
pub fn measure(report: &mut Report) -> Result<()> {
    let folder = tempfile::tempdir()?;
    run(cargo(Path::new(CHECKOUT)).args(["build", "--package=operator-cli"]))?;
    let arguments = ["new", "shop", "--group=shop.example.com", "--kind=Backup", "--path", CHECKOUT];
    run(Command::new(program("../debug/cargo-operator")?).args(arguments).current_dir(&folder))?;
    let (scaffold, bare) = (folder.path().join("shop"), folder.path().join("bare"));

    let manifest = fs::read_to_string(scaffold.join("Cargo.toml"))?;
    let manifest = manifest.replace(r#", features = ["secure-metrics"]"#, "");
    fs::write(scaffold.join("Cargo.toml"), &manifest)?;
    let library = scaffold.join("src/lib.rs");
    fs::write(&library, fs::read_to_string(&library)?.replace(".metrics_secure(true)", ""))?;
    let lines = manifest
        .lines()
        .filter(|line| !line.starts_with("operator-") && !line.starts_with("[dev-dependencies]"));
    let manifest = String::from_iter(lines.map(|line| format!("{line}\n")));
    let more = "[dependencies]\nfutures = \"0.3\"\ntracing-subscriber = \"0.3\"";
    let manifest = manifest
        .replace("[dependencies]", more)
        .replace(r#"5.3", features = ["#, r#"5.3", features = ["runtime", "#)
        .replace(r#""rt""#, r#""rt-multi-thread""#);
    fs::create_dir_all(bare.join("src"))?;
    fs::write(bare.join("Cargo.toml"), manifest)?;
    fs::write(bare.join("src/main.rs"), include_str!("bare.rs.in"))?;

    for (column, project, edited) in
        [(Column::Framework, scaffold, "src/controllers/backup.rs"), (Column::Kube, bare, "src/main.rs")]
    {
        fs::copy(Path::new(CHECKOUT).join("Cargo.lock"), project.join("Cargo.lock"))?;
        run(cargo(&project).arg("fetch"))?;
        let build = |flags: &[&str]| {
            run(cargo(&project).args(["build", "--quiet", "--target-dir=target"]).args(flags))
        };
        report.add(DEBUG_BUILD, column, build(&[])?);
        for _ in 0..3 {
            let file = project.join(edited);
            fs::write(&file, fs::read_to_string(&file)?.replace("\"message", "\"message-2"))?;
            report.add(REBUILD, column, build(&[])?);
        }
        report.add(RELEASE_BUILD, column, build(&["--release"])?);
        report.add(
            BINARY,
            column,
            fs::metadata(project.join("target/release/shop"))?.len() as f64 / f64::from(1 << 20),
        );
    }
    Ok(())
}

fn cargo(folder: &Path) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    operator_testing::hide_own_package(&mut cargo);
    cargo.current_dir(folder);
    cargo
}

/// Runs `command`, and returns how many seconds it took.
fn run(command: &mut Command) -> Result<f64> {
    let began = Instant::now();
    ensure!(command.stdout(std::io::stderr()).status()?.success(), "{command:?} failed");
    Ok(began.elapsed().as_secs_f64())
}
