//! nginx in front of one server. Dropping it kills the process.

use std::{fs, net::SocketAddr, path::Path, time::Duration};

use tokio::{
    net::{TcpSocket, TcpStream},
    process::{Child, Command},
    time::{Instant, sleep},
};

use super::journal::PATIENCE;
use crate::Result;

pub struct Nginx {
    /// Takes HTTP/2, for `grpc_pass`.
    pub grpc: SocketAddr,
    /// Takes HTTP/1.1, for `proxy_pass`.
    pub http: SocketAddr,
    _process: Child,
}

impl Nginx {
    pub async fn start(built: &Path, upstream: SocketAddr) -> Result<Self> {
        let reservations = [reserve_port()?, reserve_port()?];
        let (grpc, http) = (reservations[0].local_addr()?, reservations[1].local_addr()?);
        let configuration = include_str!("../../../../peers/nginx.conf")
            .replace("@GRPC@", &grpc.to_string())
            .replace("@HTTP@", &http.to_string())
            .replace("@UPSTREAM@", &upstream.to_string());
        let prefix = built.join("nginx");
        fs::create_dir_all(&prefix)?;
        fs::write(prefix.join("nginx.conf"), configuration)?;

        let mut command = Command::new("/usr/sbin/nginx");
        command.arg("-p").arg(prefix).args(["-c", "nginx.conf", "-e", "stderr"]);
        let mut process = command.kill_on_drop(true).spawn()?;
        let began = Instant::now();
        while TcpStream::connect(http).await.is_err() {
            ensure!(process.try_wait()?.is_none(), "nginx exited");
            ensure!(began.elapsed() < PATIENCE, "nginx is not listening");
            sleep(Duration::from_millis(20)).await;
        }
        Ok(Self { grpc, http, _process: process })
    }
}

/// nginx cannot pick a port. A socket that is bound but not listening holds one that nginx may share.
fn reserve_port() -> Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    Ok(socket)
}
