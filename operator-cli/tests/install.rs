//! Tests the CLI as installed by `cargo install --git`, outside the checkout. `scripts/try-packages` does the same for
//! an install from a registry.

#[path = "cli/support.rs"]
#[allow(dead_code, reason = "the other tests use the rest")]
mod support;

use std::{fs, path::Path};

use support::*;

/// Commits the current files to a scratch Git repository. The same files always give the same revision, so cargo can
/// reuse that revision's build.
async fn snapshot() -> (String, String) {
    let repository = Path::new(env!("CARGO_TARGET_TMPDIR")).join("snapshot.git");
    let _ = fs::remove_dir_all(&repository);
    let git = async |arguments: &[&str]| {
        let mut git = command("git", checkout(), arguments);
        git.env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", checkout())
            .env("GIT_CONFIG_GLOBAL", "/dev/null");
        for role in ["AUTHOR", "COMMITTER"] {
            let identity =
                [("NAME", "test"), ("EMAIL", "test@example.com"), ("DATE", "2000-01-01T00:00:00Z")];
            git.envs(identity.map(|(part, value)| (format!("GIT_{role}_{part}"), value)));
        }
        succeeds(git).await
    };
    for arguments in [&["init"][..], &["add", "--all"], &["commit", "--message=snapshot"]] {
        git(arguments).await;
    }
    (format!("file://{}", repository.display()), git(&["rev-parse", "HEAD"]).await.trim().to_owned())
}

#[tokio::test]
async fn installed_from_git_it_scaffolds_a_project_on_that_revision_which_runs() {
    let ((url, revision), root, parent) =
        (snapshot().await, tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let install = [
        "install",
        "--debug",
        "--locked",
        "--root",
        root.path().to_str().unwrap(),
        "--git",
        &url,
        "operator-cli",
    ];
    succeeds(command(env!("CARGO"), parent.path(), &install)).await;

    let cargo = |folder: &Path, arguments: &[&str]| {
        let mut cargo = command(env!("CARGO"), folder, &[&["operator"], arguments].concat());
        let inherited = std::env::var_os("PATH").unwrap();
        // cargo looks for subcommands in `$CARGO_HOME/bin` first, unless that folder is on the PATH. So put it last on
        // the PATH.
        let home = std::env::var_os("CARGO_HOME").map(|home| Path::new(&home).join("bin"));
        let folders =
            [root.path().join("bin")].into_iter().chain(std::env::split_paths(&inherited)).chain(home);
        cargo.env("PATH", std::env::join_paths(folders).unwrap());
        cargo
    };
    succeeds(cargo(
        parent.path(),
        &["new", "installed-shop", "--group", "shop.example.com", "--kind", "Backup"],
    ))
    .await;
    let project = Project::made_in(parent, "installed-shop");
    assert_has(
        &project.read("Cargo.toml"),
        &[&format!(
            "operator-core = {{ git = \"{url}\", rev = \"{revision}\", features = [\"secure-metrics\"] }}"
        )],
    );
    assert_has(
        &succeeds(cargo(&project.folder, &["dev", "--once"])).await,
        &["message of first-backup: Hello"],
    );
}
