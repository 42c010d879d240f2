//! nginx's configuration file.
//!
//! Text from a Route reaches the file only as a [`Host`], [`Path`] or [`Backend`]. None of these can contain a
//! character that has a special meaning to nginx.

use std::{
    collections::BTreeMap,
    fmt,
    net::{Ipv4Addr, SocketAddr},
    str::FromStr,
};

use crate::api::RouterConfigSpec;

/// Every path is relative, so that nginx needs only one writable folder, given with `-p`.
const PREAMBLE: &str = "\
# Written by the router operator, which undoes any edit.
pid nginx.pid;
error_log stderr;
events {}
http {
  access_log off;
  client_body_temp_path client_body_temp;
  proxy_temp_path proxy_temp;
  fastcgi_temp_path fastcgi_temp;
  scgi_temp_path scgi_temp;
  uwsgi_temp_path uwsgi_temp;
  server_names_hash_bucket_size 1024;
  server_names_hash_max_size 16384;
  proxy_set_header Host $host;
  proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host(String);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path(String);

#[derive(Clone, Debug)]
pub enum Backend {
    Address(SocketAddr),
    Name(Host, u16),
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.trim_matches('-') == label
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        if text.len() <= 253 && text.strip_prefix("*.").unwrap_or(text).split('.').all(is_label) {
            return Ok(Self(text.to_ascii_lowercase()));
        }
        Err("The host must be a DNS name, such as shop.example.com or *.example.com.")
    }
}

impl FromStr for Path {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~:@+,=".contains(&byte));
        // nginx removes `//`, `.` and `..` from a request's path before matching, so a path that has them would never
        // match.
        let is_normal = !text.contains("//") && !text.split('/').any(|segment| matches!(segment, "." | ".."));
        if text.starts_with('/') && text.len() <= 1024 && is_plain && is_normal {
            return Ok(Self(text.to_owned()));
        }
        Err(
            "The path must start with /, use only letters, digits and /-._~:@+,= and have no empty, . or .. segment.",
        )
    }
}

impl FromStr for Backend {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, port) = text.rsplit_once(':').filter(|_| !text.contains(['%', '*', '+']))?;
            let port = port.parse().ok().filter(|port| *port > 0)?;
            // No top-level domain is a number, so such a host is a mistyped address.
            let is_name = host.rsplit('.').next().is_some_and(|last| last.parse::<u64>().is_err());
            match text.parse() {
                Ok(address) => Some(Self::Address(address)),
                Err(_) if host.eq_ignore_ascii_case("localhost") => {
                    Some(Self::Address((Ipv4Addr::LOCALHOST, port).into()))
                }
                Err(_) => Some(Self::Name(host.parse().ok().filter(|_| is_name)?, port)),
            }
        };
        parse().ok_or(
            "The backend must be host:port, such as 192.0.2.1:8080 or shop.default.svc.cluster.local:80.",
        )
    }
}

/// A complete `nginx.conf`. `Display` produces the text of the file.
pub struct Config<'a> {
    pub router: &'a RouterConfigSpec,
    pub servers: BTreeMap<Host, BTreeMap<Path, Backend>>,
}

impl fmt::Display for Config<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RouterConfigSpec { listen, address, resolver } = self.router;
        let listen = address.map_or(listen.to_string(), |address| format!("{address}:{listen}"));
        f.write_str(PREAMBLE)?;
        resolver.iter().try_for_each(|resolver| writeln!(f, "  resolver {resolver};"))?;
        writeln!(f, "  server {{\n    listen {listen} default_server;\n    return 404;\n  }}")?;
        for (Host(host), locations) in &self.servers {
            writeln!(f, "  server {{\n    listen {listen};\n    server_name {host};")?;
            if !locations.contains_key(&Path("/".into())) {
                writeln!(f, "    location / {{ return 404; }}")?;
            }
            for (Path(path), backend) in locations {
                match backend {
                    Backend::Address(address) => {
                        writeln!(f, "    location {path} {{ proxy_pass http://{address}; }}")?
                    }
                    // nginx rejects the whole file if one backend name does not resolve, unless the name is in a
                    // variable.
                    Backend::Name(Host(name), port) => {
                        writeln!(
                            f,
                            "    location {path} {{ set $backend {name}:{port}; proxy_pass http://$backend; }}"
                        )?;
                    }
                }
            }
            writeln!(f, "  }}")?;
        }
        writeln!(f, "}}")
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Generates `valid` with up to two arbitrary characters inserted at a random position.
    fn near(valid: &'static str) -> impl Strategy<Value = String> {
        (0..=valid.len(), "[ -~\n\t\u{0}é]{0,2}")
            .prop_map(move |(at, extra)| format!("{}{extra}{}", &valid[..at], &valid[at..]))
    }

    fn syntax_of(host: &str, path: &str, backend: &str) -> Option<String> {
        let locations = [(path.parse().ok()?, backend.parse().ok()?)];
        let router = RouterConfigSpec { listen: 80, address: None, resolver: None };
        let file =
            Config { router: &router, servers: [(host.parse().ok()?, locations.into())].into() }.to_string();
        Some(
            file.chars()
                .filter(|letter| !letter.is_ascii_graphic() || "{};#$\"'\\".contains(*letter))
                .collect(),
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_text_that_is_accepted_changes_the_syntax_of_the_file(
            host in near("shop.example.com"), path in near("/cart"), backend in near("cart.example.com:80"),
        ) {
            let plain = syntax_of("a", "/a", "a:1").unwrap();
            for syntax in [syntax_of(&host, "/a", "a:1"), syntax_of("a", &path, "a:1"), syntax_of("a", "/a", &backend)] {
                prop_assert!(syntax.is_none_or(|syntax| syntax == plain));
            }
        }
    }
}
