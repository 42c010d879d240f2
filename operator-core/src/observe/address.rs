//! Where a server listens.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    str::FromStr,
};

/// An address to listen on. The default disables the server.
#[derive(Clone, Debug, Default)]
pub(crate) struct BindAddress {
    /// The socket addresses to try, in order.
    candidates: Vec<SocketAddr>,
    text: String,
}

impl BindAddress {
    pub(crate) fn all_interfaces(port: u16) -> Self {
        // The IPv6 address accepts IPv4 too. The IPv4 address is the fallback for a machine without IPv6.
        let candidates = vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
        Self { candidates, text: format!(":{port}") }
    }

    pub(crate) fn is_enabled(&self) -> bool {
        !self.candidates.is_empty()
    }

    /// Returns the port, unless it is 0 or the address is loopback only.
    pub(crate) fn public_port(&self) -> Option<u16> {
        self.candidates
            .iter()
            .find(|address| !address.ip().is_loopback())
            .map(SocketAddr::port)
            .filter(|port| *port != 0)
    }

    /// Returns the host as the user wrote it.
    pub(super) fn host(&self) -> String {
        self.text.rsplit_once(':').map_or("", |(host, _)| host).into()
    }

    /// Binds the first candidate that works, or returns `None` if the server is disabled. A candidate that is in use is
    /// an error and is not skipped, because clients could otherwise reach either program under the same address.
    pub(crate) fn listen(&self) -> Result<Option<TcpListener>, String> {
        let mut failure = None;
        for address in &self.candidates {
            match TcpListener::bind(address)
                .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
            {
                Ok(listener) => return Ok(Some(listener)),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                    return Err(format!("{} is in use", self.text));
                }
                Err(error) => failure = Some(format!("cannot listen on {}: {error}", self.text)),
            }
        }
        failure.map_or(Ok(None), Err)
    }
}

impl From<SocketAddr> for BindAddress {
    fn from(address: SocketAddr) -> Self {
        Self { candidates: vec![address], text: address.to_string() }
    }
}

impl FromStr for BindAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let candidates = match text.strip_prefix(':').map(u16::from_str) {
            _ if matches!(text, "" | "0") => Some(Vec::new()),
            Some(Ok(port)) => return Ok(Self::all_interfaces(port)),
            _ => text.to_socket_addrs().ok().map(Iterator::collect),
        };
        let candidates = candidates.ok_or("Write an address as in :8081 or 127.0.0.1:8081")?;
        Ok(Self { candidates, text: text.into() })
    }
}
