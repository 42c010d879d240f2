//! A TCP relay that records when it forwards bytes from the API server to a client. It does not terminate TLS.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::Duration,
};

use operator_bench::work;

/// A running relay. Its threads last until the benchmark exits.
pub struct Tap {
    pub url: String,
    /// The Unix times at which bytes arrived from the API server.
    arrivals: Arc<Mutex<Vec<Duration>>>,
}

impl Tap {
    pub fn to(server: String) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let tap = Self { url: format!("https://{}", listener.local_addr()?), arrivals: Arc::default() };
        let arrivals = tap.arrivals.clone();
        thread::spawn(move || -> io::Result<()> {
            loop {
                let (client, server) = (listener.accept()?.0, TcpStream::connect(&server)?);
                relay(client.try_clone()?, server.try_clone()?, || {})?;
                let arrivals = arrivals.clone();
                relay(server, client, move || {
                    arrivals.lock().unwrap_or_else(PoisonError::into_inner).push(work::now())
                })?;
            }
        });
        Ok(tap)
    }

    /// Returns when the first bytes after `time` were forwarded.
    pub fn first_after(&self, time: Duration) -> Option<Duration> {
        let arrivals = self.arrivals.lock().unwrap_or_else(PoisonError::into_inner);
        arrivals.get(arrivals.partition_point(|arrival| *arrival < time)).copied()
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream, note: impl Fn() + Send + 'static) -> io::Result<()> {
    to.set_nodelay(true)?;
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            note();
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Both)
    });
    Ok(())
}
