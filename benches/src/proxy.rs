//! A TCP proxy that stands in for a host's link of 1 Gbit/s: its connections share that rate, in
//! each direction.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

const BYTES_PER_SECOND: f64 = 125e6;
const CHUNK_BYTES: usize = 128 << 10;
/// A link may catch up on this much, so that a thread which oversleeps does not lower the rate.
const BURST: Duration = Duration::from_millis(2);

/// When the link will have carried all that it was given.
type Link = Arc<Mutex<Instant>>;

/// Returns the address that forwards to `target` until the process ends.
pub fn start(target: SocketAddr) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let links: [Link; 2] = [(); 2].map(|()| Arc::new(Mutex::new(Instant::now())));
    let connect = move |client: io::Result<TcpStream>| {
        let (client, server) = (client?, TcpStream::connect(target)?);
        for ((from, to), link) in [(&client, &server), (&server, &client)].into_iter().zip(&links) {
            let (from, to, link) = (from.try_clone()?, to.try_clone()?, Arc::clone(link));
            to.set_nodelay(true)?;
            thread::spawn(move || forward(&from, &to, &link).and(to.shutdown(Shutdown::Both)));
        }
        io::Result::Ok(())
    };
    // A client whose connection could not be forwarded sees it closed.
    thread::spawn(move || listener.incoming().map(connect).for_each(drop));
    Ok(address)
}

fn forward(mut from: &TcpStream, mut to: &TcpStream, link: &Link) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK_BYTES];
    while let bytes @ 1.. = from.read(&mut chunk)? {
        let now = Instant::now();
        let mut free_at = link.lock().expect("nothing panics under this lock");
        *free_at =
            (*free_at).max(now - BURST) + Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND);
        let wait = free_at.saturating_duration_since(now);
        drop(free_at);
        thread::sleep(wait);
        to.write_all(&chunk[..bytes])?;
    }
    Ok(())
}
