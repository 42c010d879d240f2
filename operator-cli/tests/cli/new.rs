//! The `new` command, and the shell completions.

use crate::support::*;

#[tokio::test]
async fn a_new_project_passes_its_checks_and_runs_untouched() {
    let plain = Project::new("plain-shop", &["--kind", "Backup"]).await;
    assert_eq!(plain.check().await.len(), 3);
    assert_has(
        &succeeds(plain.cli(&["dev", "--once"])).await,
        &["first first-backup True", "message of first-backup: Hello"],
    );

    // The kind `Cluster` has the same name as a type that the generated test uses.
    let full = Project::new(
        "full-shop",
        &["--kind", "Cluster", "--aggregate", "--init", "--api-version", "v1alpha1"],
    )
    .await;
    assert!(full.check().await.contains(&"no_number_is_given_twice_after_a_failover".into()));
    assert_has(
        &succeeds(full.cli(&["dev", "--once"])).await,
        &["first 1 clusters True", "first of clusters: Hello"],
    );
}

#[tokio::test]
async fn with_no_group_it_is_for_a_built_in_kind() {
    let project = Project::with_no_group("copier", &["--kind", "Secret"]).await;
    fails(cli(&project.folder, &["new", "shop", "--kind", "Backup"]), &["Pass --group"]).await;
    assert_eq!(project.check().await, ["only_one_with_no_label_gets_a_warning"]);
}

#[tokio::test]
async fn a_bad_name_is_refused_with_the_reason_and_nothing_is_made() {
    let parent = tempfile::tempdir().unwrap();
    std::fs::create_dir(parent.path().join("used")).unwrap();
    std::fs::write(parent.path().join("used/notes.txt"), "mine").unwrap();
    let (long_name, long_kind) = ("a".repeat(57), "Ab".repeat(20));
    let cases = [
        ("match", "a.example", "Backup", "keyword of Rust"),
        ("My_Shop", "a.example", "Backup", "as in my-shop"),
        ("9lives", "a.example", "Backup", "start with a letter"),
        ("tokio", "a.example", "Backup", "dependencies has that name"),
        (&long_name, "a.example", "Backup", "over 55 letters"),
        ("used", "a.example", "Backup", "not empty: it has notes.txt"),
        ("used/notes.txt/shop", "a.example", "Backup", "as a folder"),
        ("shop", "shop", "Backup", "wants a dot"),
        ("shop", "Shop.example", "Backup", "lower-case"),
        ("shop", "shop..example", "Backup", "domain name"),
        ("shop", "shop.example/v1", "Backup", "--api-version"),
        ("shop", "shop.k8s.io", "Backup", "approved"),
        ("shop", "a.example", "back_up", "as in BackUp"),
        ("shop", "a.example", "Self", "keyword of Rust"),
        ("shop", "a.example", "Option", "another use for `Option`"),
        ("shop", "a.example", "B\"]//", "ASCII letters"),
        ("shop", "a.example", &long_kind, "too long"),
    ];
    for (name, group, kind, reason) in cases {
        fails(cli(parent.path(), &["new", name, "--group", group, "--kind", kind]), &[reason]).await;
    }
    for (flag, value, reason) in
        [("--api-version", "1", "v1alpha1"), ("--path", ".", "no operator-core"), ("--git", "a:b", "ssh://")]
    {
        fails(
            cli(parent.path(), &["new", "shop", "--group", "a.example", "--kind", "Backup", flag, value]),
            &[reason],
        )
        .await;
    }
    assert_eq!(walkdir::WalkDir::new(parent.path()).into_iter().count(), 3);
}

#[tokio::test]
async fn it_takes_the_source_that_is_named_and_works_inside_another_workspace() {
    let parent = tempfile::tempdir().unwrap();
    std::fs::write(parent.path().join("Cargo.toml"), "[workspace]\n").unwrap();
    let flags = ["--kind", "Shelf", "--git", "https://example.com/a \"b\".git", "--rev", "0a1b"];
    succeeds(cli(parent.path(), &[&["new", "shop", "--group", "a.example"][..], &flags].concat())).await;
    let project = Project::made_in(parent, "shop");
    let metadata =
        succeeds(command(env!("CARGO"), &project.folder, &["metadata", "--no-deps", "--format-version=1"]))
            .await;
    assert_has(&metadata, &["git+https://example.com/a%20%22b%22.git?rev=0a1b"]);
    assert_has(&project.read("src/api/shelf.rs"), &["plural = \"shelves\""]);
    let workflow: serde_json::Value =
        serde_saphyr::from_str(&project.read(".github/workflows/ci.yml")).unwrap();
    let install = "cargo install --locked --git 'https://example.com/a \"b\".git' --rev 0a1b operator-cli";
    assert!(
        workflow["jobs"]["test"]["steps"].as_array().unwrap().iter().any(|step| step["run"] == install),
        "{workflow}"
    );
}

#[tokio::test]
async fn bash_completes_subcommands_and_flags() {
    let script = succeeds(cli(checkout(), &["completions", "bash"])).await;
    let probe = r#"
        complete_last() {
            COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            $(complete -p cargo-operator | sed 's/.*-F \([^ ]*\).*/\1/') "$1" "${COMP_WORDS[$COMP_CWORD]}" "${COMP_WORDS[$COMP_CWORD - 1]}"
            echo "${COMPREPLY[@]}"
        }
        complete_last cargo-operator gen
        complete_last cargo-operator add controller --agg
    "#;
    let outcome = run(command("bash", checkout(), &[]), &(script + probe)).await;
    assert_eq!(outcome.printed, "generate\n--aggregate\n", "{}", outcome.said);
}
