//! nginx in front of three replicas. Dropping it kills the process.

use std::{fs, path::PathBuf};

use tokio::process::{Child, Command};

use crate::replica::{Port, Replica};

pub struct Nginx {
    pub port: Port,
    directory: PathBuf,
    _process: Child,
}

impl Nginx {
    pub async fn start(replicas: &[Replica]) -> Self {
        let port = Port::reserve();
        let mut config = include_str!("nginx.conf").replace("@LISTEN@", &port.to_string());
        for (index, replica) in replicas.iter().enumerate() {
            config = config.replace(&format!("@{index}@"), &replica.port.to_string());
        }
        let directory = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("nginx-{port}"));
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("nginx.conf"), config).unwrap();

        let process = Command::new("/usr/sbin/nginx")
            .args(["-c", "nginx.conf", "-e", "stderr", "-p"])
            .arg(&directory)
            .kill_on_drop(true)
            .spawn()
            .expect("nginx is installed");
        port.wait_for_health(true).await;
        Self { port, directory, _process: process }
    }

    pub fn set_ready(&self, replica_index: usize, is_ready: bool) {
        let marker = self.directory.join(format!("unready-{replica_index}"));
        if is_ready { fs::remove_file(marker) } else { fs::write(marker, "") }.unwrap();
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.directory);
    }
}
