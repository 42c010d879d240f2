//! `add controller`, in projects that their users have edited.

use std::fs;

use crate::support::*;

fn add(project: &Project, flags: &[&str]) -> std::process::Command {
    project.cli(&[&["add", "controller", "--kind"], flags].concat())
}

#[tokio::test]
async fn what_is_added_to_an_edited_project_passes_its_checks_and_runs() {
    let project = Project::new("grown-shop", &["--kind", "Backup"]).await;
    fs::rename(project.folder.join("src/api/mod.rs"), project.folder.join("src/api.rs")).unwrap();
    project.edit("src/api.rs", "mod backup;", "mod backup; // Größe");
    project.edit("src/lib.rs", "    Operator::new", "    let plain = Operator::new");
    project.edit("src/lib.rs", "secure(true)", "secure(true);\n    plain.warm_standby(false)");

    let additions: [&[&str]; 7] = [
        &["Type", "--init"],
        &["Policy", "--aggregate", "--group", "rules.example.com"],
        &["Deployment", "--group", "apps", "--controller-name", "Inspector"],
        &["Gateway", "--group", "gateway.networking.k8s.io", "--external"],
        &["Node", "--init"],
        &["ConfigMap", "--aggregate", "--init"],
        &["Backup", "--aggregate"],
    ];
    for flags in additions {
        succeeds(add(&project, flags)).await;
    }
    assert_eq!(project.check().await.len(), 15);
    assert_has(&project.read("src/api.rs"), &["mod backup; // Größe\n"]);
    project.edit(
        "samples/backup.yaml",
        "name: first",
        "name: first\n  labels: {app.kubernetes.io/name: till}",
    );
    assert!(!project.read("src/lib.rs").contains("api::Gateway"));
    let schema = "schema: {openAPIV3Schema: {type: object}}";
    project.write("samples/gateways.yaml", &format!(
        "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
          metadata: {{name: gateways.gateway.networking.k8s.io, annotations: {{api-approved.kubernetes.io: unapproved}}}},
          spec: {{group: gateway.networking.k8s.io, scope: Namespaced, names: {{kind: Gateway, plural: gateways}},
                  versions: [{{name: v1, served: true, storage: true, {schema}}}]}}}}"
    ));
    let shown = succeeds(project.cli(&["dev", "--once"])).await;
    assert_has(
        &shown,
        &["first 1 first-type True", "first policies True", "till of backups-by-application: 1"],
    );
}

#[tokio::test]
async fn it_only_inserts_into_a_file_that_is_not_formatted() {
    let project = Project::new("shop", &["--kind", "Backup"]).await;
    let library = "\u{feff}// Operator::new(\"é\")\r\npub mod api;\r\nmod controllers { mod backup; }\r\nmod wiring;\r\n";
    let wiring = "pub fn make()->Operator{\n\toperator_core::Operator::new(NAME)\n\t\t.controller::<B>()\n\t\t.given(1)}\n\
        #[cfg(test)] fn other() { Operator::new(\"test\"); }\n";
    project.write("src/lib.rs", library);
    project.write("src/wiring.rs", wiring);
    assert_has(&succeeds(add(&project, &["Report"])).await, &["It has no test"]);
    let declared = "mod backup; \r\nmod report;\r\npub use self::report::ReportController;\r\n}";
    assert_eq!(project.read("src/lib.rs"), library.replace("mod backup; }", declared));
    let wired = wiring
        .replace("(NAME)", "(NAME).crd::<crate::api::Report>()")
        .replace("<B>()", "<B>()\n\t\t.controller::<crate::controllers::ReportController>()");
    assert_eq!(project.read("src/wiring.rs"), wired);
}

#[tokio::test]
async fn where_a_line_has_no_place_it_changes_nothing_and_says_what_to_add() {
    let project = Project::new("shop", &["--kind", "Backup"]).await;
    project.edit("src/lib.rs", "Operator::new(\"shop\")", "elsewhere::base()");
    project.edit("Cargo.toml", "schemars = \"1\"\n", "");
    let before = project.files();
    let lines = [".crd::<crate::api::Report>()", ".controller::<crate::controllers::ReportController>()"];
    fails(
        add(&project, &["Report"]),
        &["nothing was changed", lines[0], lines[1], "a dependency on schemars"],
    )
    .await;
    assert_eq!(project.files(), before);

    project.edit("src/lib.rs", "elsewhere::base()", &format!("elsewhere::base(){}", lines.concat()));
    project.edit("Cargo.toml", "serde =", "schemars = \"1\"\nserde =");
    let wired = project.read("src/lib.rs");
    assert_has(&succeeds(add(&project, &["Report"])).await, &["created src/controllers/report.rs"]);
    assert_eq!(project.read("src/lib.rs"), wired);
}

#[tokio::test]
async fn it_overwrites_nothing_and_refuses_what_would_not_work() {
    let project = Project::new("shop", &["--kind", "Backup"]).await;
    project.write("tests/report.rs", "// mine\n");
    let before = project.files();
    let cases: [(&[&str], &str); 8] = [
        (&["Report"], "tests/report.rs is there already"),
        (&["Backup"], "has a `BackupController` already"),
        (&["BackupStatus"], "src/api/backup.rs has a `BackupStatus` already"),
        (&["Backups"], "Backup has the plural backups already"),
        (&["BackupList"], "could not tell BackupList from Backup"),
        (&["Gateway", "--group", "gateway.networking.k8s.io"], "pass --external"),
        (&["Event"], "woken by its own"),
        (&["Pod", "--plural", "pods"], "for a new kind"),
    ];
    for (flags, reason) in cases {
        fails(add(&project, flags), &[reason]).await;
    }
    assert_eq!(project.files(), before);

    project.write("src/api/backup.rs", "\n\nstruct {");
    fails(add(&project, &["Invoice"]), &["src/api/backup.rs, line 3, is not valid Rust"]).await;
}

#[tokio::test]
async fn it_finds_its_way_through_modules_that_have_been_rearranged() {
    let project = Project::new("shop", &["--kind", "Backup"]).await;
    project.write(
        "src/api/v1/backup.rs",
        &project.read("src/api/backup.rs").replace("namespaced", "namespaced, root = \"Saved\""),
    );
    project.write("src/api/mod.rs", "mod v1 {\n    pub mod backup;\n}\npub use v1::backup::Saved;\n");
    project
        .write("src/controllers/mod.rs", "pub mod backup;\nmod invoice {}\n\n#[cfg(test)]\nmod tests {}\n");
    project.edit("src/lib.rs", "-> Operator {", "-> Result<Operator> {");
    project.edit("src/lib.rs", ".crd::<api::Backup>()", ".crd::<other::Report>()");

    assert_has(&succeeds(add(&project, &["Backup", "--aggregate"])).await, &["It has no test"]);
    assert_has(
        &project.read("src/controllers/backup_aggregator.rs"),
        &["use crate::api;", "Group<api::Saved>"],
    );
    assert!(
        project.read("src/controllers/mod.rs").ends_with("BackupAggregator;\n\n#[cfg(test)]\nmod tests {}\n")
    );
    succeeds(add(&project, &["Report"])).await;
    assert_has(&project.read("src/lib.rs"), &[".crd::<api::Report>()"]);
    fails(add(&project, &["Invoice"]), &["a module controllers::invoice already"]).await;

    project.edit("src/lib.rs", "pub mod api;", "pub use shop_api as api;");
    fails(
        add(&project, &["Receipt", "--group", "a.example"]),
        &["nothing was changed", "another name for the `use`"],
    )
    .await;
}

#[tokio::test]
async fn webhooks_that_are_added_pass_the_projects_checks_and_see_its_samples() {
    let project = Project::new("guarded-shop", &["--kind", "Backup"]).await;
    let add = |flags: &[&str]| project.cli(&[&["add", "webhook", "--kind"], flags].concat());
    fails(add(&["Report"]), &["neither built in nor in this project"]).await;
    assert_has(&succeeds(add(&["Backup"])).await, &["changed Cargo.toml", "created tests/backup_webhook.rs"]);
    assert_has(&project.read("Cargo.toml"), &["features = [\"secure-metrics\", \"webhooks\"]"]);
    assert_has(&succeeds(add(&["Pod", "--validate"])).await, &["It has no test"]);
    fails(add(&["Backup", "--mutate"]), &["has a `BackupWebhook`"]).await;
    assert!(project.check().await.contains(&"the_webhook_looks_after_the_tier".into()));

    project.edit(
        "src/controllers/backup_webhook.rs",
        "let labels",
        "backup.spec.message += \", mutated\";\nlet labels",
    );
    assert_has(&succeeds(project.cli(&["dev", "--once"])).await, &["Hello, mutated"]);

    project.edit("Cargo.toml", "# flags = [", "flags = [\"--webhook-cert-dir=/certs\", ");
    succeeds(project.cli(&["generate"])).await;
    assert_has(
        &project.read("config/manager/kustomization.yaml"),
        &["service.yaml", "validating_webhook_configuration.yaml"],
    );
    let flags = [
        "template",
        "charts/guarded-shop",
        "--namespace=tools",
        "--set=volumes[0].name=own,volumeMounts[0].name=own",
    ];
    let rendered = succeeds(command(HELM.find().await.unwrap(), &project.folder, &flags)).await;
    assert_has(
        &rendered,
        &[
            "mountPath: /certs",
            "- name: own",
            "tools/guarded-shop-webhook-cert",
            r#"request.namespace == \"tools\""#,
        ],
    );
    assert!(
        !rendered.contains("hole-for") && !rendered.contains("- validatingwebhookconfigurations"),
        "{rendered}"
    );
}
