use proptest::prelude::*;

use super::*;

const SECRET: &str = "s3cr3t";

fn kubeconfig(cluster: &str, user: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: {SECRET}\n\
         contexts:\n- name: {SECRET}\n  context: {{cluster: {SECRET}, user: {SECRET}}}\n\
         clusters:\n- name: {SECRET}\n  cluster:\n    server: https://{SECRET}.example:6443\n    {cluster}\n\
         users:\n- name: {SECRET}\n  user:\n    {user}\n\
         - name: unused\n  user: {{exec: {{command: {SECRET}}}}}\n"
    )
}

fn token_in(bytes: &[u8]) -> String {
    serde_json::json!(parse(bytes, &[]).unwrap().auth_info)["token"].as_str().unwrap().into()
}

#[test]
fn what_could_run_a_program_or_read_a_file_is_refused_unless_it_is_allowed() {
    use KubeconfigFeature::*;
    let token = "token: s3cr3t";
    let cases = [
        ("", "exec: {command: s3cr3t, apiVersion: v1}", Some(Exec)),
        ("", "token: s3cr3t\n    exec: {command: s3cr3t}", Some(Exec)),
        ("", "tokenFile: /s3cr3t", Some(Files)),
        ("", "client-certificate: /s3cr3t", Some(Files)),
        ("", "client-key: /s3cr3t", Some(Files)),
        ("proxy-url: http://s3cr3t", token, Some(Proxy)),
        ("insecure-skip-tls-verify: true", token, Some(Insecure)),
        ("certificate-authority: /s3cr3t", token, None),
        ("", "auth-provider: {name: gcp, config: {cmd-path: /s3cr3t}}", None),
        ("", "username: s3cr3t\n    password: s3cr3t", None),
        ("", "token: s3cr3t\n    as: s3cr3t", None),
        ("certificate-authority-data: s3cr3t", token, None),
        ("", "token: [s3cr3t", None),
    ];
    for (cluster, user, feature) in cases {
        let (text, all) = (kubeconfig(cluster, user), [Exec, Files, Proxy, Insecure]);
        let others = Vec::from_iter(all.into_iter().filter(|other| Some(*other) != feature));
        for allowed in [&[][..], &others] {
            let error = parse(text.as_bytes(), allowed).map(drop).expect_err(&text);
            assert!(!error.contains(SECRET), "{error}");
        }
        assert_eq!(parse(text.as_bytes(), &all).is_ok(), feature.is_some(), "{text}");
    }
}

#[test]
fn plain_http_is_refused_except_on_loopback() {
    let at = |server| kubeconfig("", "token: a").replace("https://s3cr3t.example", server);
    for (server, is_taken) in [("http://a.example", false), ("a.example", false), ("http://127.0.0.1", true)]
    {
        assert_eq!(parse(at(server).as_bytes(), &[]).is_ok(), is_taken, "{server}");
        assert!(parse(at(server).as_bytes(), &[KubeconfigFeature::Insecure]).is_ok());
    }
}

#[test]
fn a_kubeconfig_reads_the_same_however_it_was_saved() {
    let clean =
        kubeconfig("proxy-url: ''\n    insecure-skip-tls-verify: false", "token: abc\n    tokenFile: ''");
    let json = serde_saphyr::from_str::<serde_json::Value>(&clean).unwrap().to_string();
    let utf16 = Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes));
    let texts = [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        format!("---\n# mine\n{clean}\n\n"),
        clean.replace("abc", "|\n      abc"),
        json,
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([clean.into_bytes(), utf16]) {
        assert_eq!(token_in(&bytes), "abc");
    }
}

#[test]
fn a_kubeconfig_that_is_too_large_or_expands_without_end_is_refused() {
    assert!(parse(&vec![b'#'; MAX_BYTES + 1], &[]).unwrap_err().contains("1 MiB"));
    let aliases = String::from_iter(
        (1..40).map(|level| format!("l{level}: &l{level} [*l{0}, *l{0}, *l{0}]\n", level - 1)),
    );
    assert!(parse(format!("l0: &l0 [x]\n{aliases}").as_bytes(), &[]).is_err());
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn no_error_quotes_a_damaged_kubeconfig(from in 0..330usize, length in 0..40usize, inserted in "[ -~\\n]{0,4}") {
        let mut text = kubeconfig("", "token: s3cr3t");
        text.replace_range(from.min(text.len())..(from + length).min(text.len()), &inserted);
        if let Err(error) = parse(text.as_bytes(), &[]) {
            prop_assert!(!error.contains("3cr3"), "{error}");
        }
    }
}
