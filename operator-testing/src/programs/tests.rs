//! Tests the search for programs, using temporary folders and a download server that the test starts.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use sha2::{Digest, Sha512};
use tempfile::TempDir;

use super::*;

struct Machine {
    root: TempDir,
    places: Places,
    downloads: Arc<AtomicUsize>,
}

impl Machine {
    /// Creates a machine with no programs. Its envtest index has the archive's real checksum only if `honest_checksum`
    /// is true.
    fn new(honest_checksum: bool) -> Self {
        let (root, downloads) = (TempDir::new().unwrap(), Arc::default());
        fs::create_dir(root.path().join("assets")).unwrap();
        let places = Places {
            assets: Some(root.path().join("assets")),
            cache: root.path().join("cache"),
            path: vec![root.path().join("path")],
            conda_programs: Vec::new(),
            envtest_index: serve_envtest(honest_checksum, Arc::clone(&downloads)),
        };
        Self { root, places, downloads }
    }

    /// Creates a shell script. A child process writes the file, because Linux refuses to run a file that is open for
    /// writing, and a process that a concurrent test forks would inherit our open descriptor.
    fn add_program(&self, path: &str, script: &str) -> PathBuf {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let write = r#"printf '#!/bin/sh\n%s\n' "$2" > "$1" && chmod +x "$1""#;
        let status =
            std::process::Command::new("sh").args(["-c", write, "sh"]).arg(&path).arg(script).status();
        assert!(status.unwrap().success());
        path
    }
}

fn archive() -> Vec<u8> {
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for name in ["etcd", "kube-apiserver", "kubectl"] {
        let mut header = tar::Header::new_gnu();
        header.set_size(name.len() as u64);
        tar.append_data(&mut header, format!("controller-tools/envtest/{name}"), name.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap()
}

/// Serves an envtest index, and the archive of the newest 1.34 release behind a redirect. Returns the index's URL.
fn serve_envtest(honest_checksum: bool, downloads: Arc<AtomicUsize>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let base = format!("http://{}", listener.local_addr().unwrap());
    let hash = hex::encode(Sha512::digest(if honest_checksum { archive() } else { Vec::new() }));
    let release = |version: &str, path: &str| {
        format!(
            "  {version}:\n    envtest-{version}-{}.tar.gz:\n      hash: {hash}\n      selfLink: {base}{path}\n",
            envtest::platform()
        )
    };
    let releases =
        [("v1.34.9", "/older"), ("v1.34.10", "/newest"), ("v1.34.11-rc.1", "/early"), ("v1.35.0", "/other")];
    let index = format!("releases:\n{}", releases.map(|(version, path)| release(version, path)).concat());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let (status, body) = match head[0].split(' ').nth(1).unwrap() {
                "/index.yaml" => ("200 OK", index.clone().into_bytes()),
                "/newest" => ("302 Found\r\nLocation: /blob", Vec::new()),
                "/blob" => {
                    downloads.fetch_add(1, Ordering::SeqCst);
                    ("200 OK", archive())
                }
                _ => ("404 Not Found", Vec::new()),
            };
            write!(
                stream,
                "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            )
            .unwrap();
            stream.write_all(&body).unwrap();
        }
    });
    format!("{base}/index.yaml")
}

#[test]
fn the_assets_come_first_then_the_cache_then_the_path() {
    let machine = Machine::new(true);
    let find = || machine.places.find(Program::ETCD, None).unwrap();
    let on_path = machine.add_program("path/etcd", "");
    assert_eq!(find(), on_path);

    let cached = machine.add_program("cache/conda-etcd/bin/etcd", "");
    assert_eq!(find(), on_path, "an unfinished install must not count");
    fs::write(machine.root.path().join("cache/conda-etcd/.complete"), "").unwrap();
    assert_eq!(find(), cached);

    let in_assets = machine.add_program("assets/etcd", "");
    assert_eq!(find(), in_assets);
    assert_eq!(machine.places.find(Program::ETCD.pinned(), None).unwrap(), cached);
    assert_eq!(machine.downloads.load(Ordering::SeqCst), 0);

    fs::remove_dir_all(machine.root.path().join("assets")).unwrap();
    assert!(machine.places.find(Program::ETCD, None).unwrap_err().to_string().contains("which is no folder"));
}

#[test]
fn conda_goes_before_the_archive_and_is_asked_for_conda_forge_alone() {
    let machine = Machine::new(true);
    machine.add_program(
        "path/mamba",
        r#"mkdir -p "$8/bin" && echo "$4 $5 $6 $9" > "$8/bin/etcd" && chmod +x "$8/bin/etcd""#,
    );
    let installed = fs::read_to_string(machine.places.find(Program::ETCD, None).unwrap()).unwrap();
    assert_eq!(installed, "--override-channels --channel conda-forge etcd\n");
    assert_eq!(machine.downloads.load(Ordering::SeqCst), 0);
}

#[test]
fn tests_that_start_side_by_side_share_one_download() {
    let machine = Machine::new(true);
    machine.add_program("path/conda", "exit 1");
    std::thread::scope(|scope| {
        for program in [Program::ETCD, Program::KUBE_APISERVER, Program::KUBECTL].repeat(3) {
            let places = &machine.places;
            scope.spawn(move || {
                assert_eq!(fs::read_to_string(places.find(program, None).unwrap()).unwrap(), program.name)
            });
        }
    });
    assert_eq!(machine.downloads.load(Ordering::SeqCst), 1);
}

#[test]
fn an_archive_with_the_wrong_checksum_is_not_unpacked() {
    let machine = Machine::new(false);
    let error = machine.places.find(Program::ETCD, None).unwrap_err().to_string();
    assert!(error.contains("checksum"), "{error}");
    assert!(!machine.root.path().join("cache/envtest-1.34").exists());
}

#[test]
fn a_program_that_cannot_be_had_gives_an_error_that_says_what_to_install() {
    let machine = Machine::new(true);
    machine.add_program("path/micromamba", "echo nothing provides nginx >&2; exit 1");
    let error = machine.places.find(Program::new("nginx", "nginx"), None).unwrap_err().to_string();
    assert!(error.contains("nothing provides nginx") && error.contains("install nginx yourself"), "{error}");
}
